"""One module to a format. Each has `read(path, options)`; the tabular ones have `source(path, options)` too."""
