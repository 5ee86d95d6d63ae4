"""A stream of batches whose position survives a change of world size."""
