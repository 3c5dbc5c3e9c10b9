"""Parts that several plugins need."""
