"""Apps as the daemon stores them: their records, their locks, and what their state means."""
