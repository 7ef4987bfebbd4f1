"""Listeners that publish the results of a pass: to the terminal, a hook or a metrics file."""
