"""From the store to one report model, and from that to text, JSON, metrics and a web page."""
