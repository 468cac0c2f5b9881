"""EnvManager: envs that are stepped one by one, in DI-engine's style."""
