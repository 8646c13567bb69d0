"""One folder layout a file. Each has `open_folder(folder)`; they are asked in `ORDER`."""
