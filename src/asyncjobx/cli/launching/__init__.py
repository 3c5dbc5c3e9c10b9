"""What `run` and `sweep` need to make, submit and show their apps."""
