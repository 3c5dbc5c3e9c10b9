"""Finding a run's outputs, and pulling them."""
