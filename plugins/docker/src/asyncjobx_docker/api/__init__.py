"""The daemon's API: finding the daemon, calling it, and reading its formats."""
