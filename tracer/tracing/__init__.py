"""One traced run after another: the runner and the witnesses joined, ending in a result."""
