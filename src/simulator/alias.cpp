// This empty file is linked once under each vendor library's name. Each result depends on the
// simulator, so the loader finds the vendor's functions there.
