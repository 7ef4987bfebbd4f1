"""Which tool runs next, and how long a lap takes. Pure: the caller brings the clock and the I/O."""
