"""What is particular to sentence-transformers, diffusers and timm."""
