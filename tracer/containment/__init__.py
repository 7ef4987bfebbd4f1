"""Containment: a run sees and changes a private copy of each watched folder."""
