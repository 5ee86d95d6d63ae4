"""The places that hold a run, and copying between them."""
