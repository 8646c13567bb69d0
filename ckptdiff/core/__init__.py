"""What every other package speaks of: checkpoints, tensors, files, findings and results."""
