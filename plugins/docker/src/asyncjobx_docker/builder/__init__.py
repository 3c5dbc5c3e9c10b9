"""The `docker` workspace builder."""
