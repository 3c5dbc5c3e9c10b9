"""Starts, restarts, stops and deletes apps, and the process that does so unattended."""
