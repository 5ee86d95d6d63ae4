"""One run in one store: finding, committing, keeping and pinning its checkpoints."""
