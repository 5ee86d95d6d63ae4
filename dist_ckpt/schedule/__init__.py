"""When to save: intervals, signals and cloud notices."""
