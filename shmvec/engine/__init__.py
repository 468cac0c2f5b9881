"""The caller's side, under every front: commands, timeouts and recovery."""
