"""What makes other libraries' envs and wrappers work: `adapt`, and what is done by default."""
