"""Checkpoints on the nodes themselves: who copies to whom, the order of a local save, and reading one back."""
