"""The `docker` scheduler."""
