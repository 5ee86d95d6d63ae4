"""A run's checkpoints: finding, committing, keeping, copying and verifying them."""
