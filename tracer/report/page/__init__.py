"""The overview as one HTML page that needs no network."""
