"""Reading what is stored, without torch."""
