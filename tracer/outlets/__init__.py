"""Listeners that carry a pass's news elsewhere: the terminal, a hook, a metrics file."""
