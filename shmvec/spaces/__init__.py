"""Spaces laid out in shared memory. Nothing here starts a process."""
