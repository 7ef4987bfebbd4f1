"""A pass: the scheduler, the tracing session and the store, driven by one loop."""
