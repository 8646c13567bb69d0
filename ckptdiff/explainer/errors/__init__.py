"""One kind of error a file."""
