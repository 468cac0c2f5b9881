"""The operating system and the standard library. Nothing here knows of envs."""
