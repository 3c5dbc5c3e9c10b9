"""What `watch`, `logs` and `map` return."""
