"""Polling backends, and telling what their replies mean."""
