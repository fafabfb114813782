"""The papers' experiments. Each module has `run(folder, ...)`, which goes on from the cells that the folder holds."""
