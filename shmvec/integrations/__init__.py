"""Fronts for other libraries. Each module imports its library, and `import shmvec` loads none."""
