"""Fronts for other libraries. Each module imports its own, and nothing in shmvec imports them."""
