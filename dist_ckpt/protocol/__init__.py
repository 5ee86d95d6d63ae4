"""The order of a save, a restore and a milestone across ranks. Nothing here imports torch."""
