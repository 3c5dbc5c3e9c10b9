"""Using trackers, in the launcher and in jobs."""
