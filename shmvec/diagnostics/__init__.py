"""What `shmvec bench` and `shmvec check` measure. The commands only parse and print."""
