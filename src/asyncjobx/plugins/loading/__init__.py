"""Finding plugins, and deciding which of them gets a name."""
