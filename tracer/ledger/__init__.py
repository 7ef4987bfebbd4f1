"""The ledger: who changed each file, and the two queries on it, `liveness` and `blame`."""
