// Linked on its own under each driver's soname. The library is empty and depends on the simulator,
// where the loader then finds the driver's functions.
