"""Starts tests as their owner, and ends their whole process trees."""
