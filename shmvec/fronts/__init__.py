"""The public classes. Each translates an API into the engine's verbs."""
