"""What shmvec needs of the operating system and the standard library. None of it knows of envs."""
