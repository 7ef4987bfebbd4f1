"""Single runs in detail: the source line of each write, the slow lines, and the other effects."""
