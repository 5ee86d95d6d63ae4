"""Fitting what another tool saved to the live objects."""
