"""The kernel interfaces that observe a run, each yielding plain events."""
