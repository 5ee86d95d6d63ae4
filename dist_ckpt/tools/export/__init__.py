"""A checkpoint in formats that other tools read."""
