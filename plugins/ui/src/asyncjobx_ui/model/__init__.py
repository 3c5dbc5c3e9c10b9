"""What the UI knows and does. Nothing here imports Textual."""
