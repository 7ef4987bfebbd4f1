"""What the reports say, as typed views. The formats in `report` only lay them out."""
