"""Traced runs: the runner, a backend and attribution joined, ending in a result."""
