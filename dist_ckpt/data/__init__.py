"""A data loader whose position survives a change of world size."""
