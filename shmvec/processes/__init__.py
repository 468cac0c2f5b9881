"""Starts, watches, kills and cleans up after processes. Nothing here knows of envs."""
