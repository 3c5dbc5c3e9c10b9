"""Lists, reads and keeps the files that a run wrote."""
