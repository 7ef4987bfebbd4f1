"""Thin layers over the operating system: users, paths and libc."""
