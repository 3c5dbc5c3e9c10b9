"""The `ssh` scheduler: `local`, on another machine."""
