"""One way to train and save a file, each with a list `WORKFLOWS`."""
