"""From events to a verdict: a history for each file, then named rules. No I/O happens here."""
