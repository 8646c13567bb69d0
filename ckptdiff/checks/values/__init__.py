"""What only the values show."""
