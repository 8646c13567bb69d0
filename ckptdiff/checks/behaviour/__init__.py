"""What only running the model shows."""
