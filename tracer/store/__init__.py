"""The SQLite store: results, findings and the scheduler's state."""
