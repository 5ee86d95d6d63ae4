"""Live objects to and from plain state: named tensors, and trees of values."""
