"""One folder layout a file. Each has `open_folder(folder)`, and is listed in `loaders`."""
