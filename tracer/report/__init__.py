"""The formats: text, JSON, metrics and the page."""
