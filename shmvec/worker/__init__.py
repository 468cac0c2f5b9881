"""What runs where the envs live: building, calling and closing them."""
