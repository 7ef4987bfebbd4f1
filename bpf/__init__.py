"""The kernel side: probes, their loader and the records they send. Knows no verdicts."""
