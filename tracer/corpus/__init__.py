"""Which tools exist, how each is dry-run, and what their headers declare."""
