"""Checks for a machine with a GPU. They need neither pytest nor a network, and use only the public API."""
