"""Columns of sound and images: as the arrays that a model takes, or as stored files."""
