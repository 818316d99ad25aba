// Linked on its own under each vendor library's name. The result is empty and depends on the
// simulator, where the loader then finds the functions.
