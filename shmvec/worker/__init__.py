"""The code that builds, calls and closes envs, in the process that holds them."""
