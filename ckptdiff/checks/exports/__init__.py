"""Merged, quantized and converted models: against their source, and against themselves."""
