"""Splits a script into the test's code, the preamble and the real code."""
