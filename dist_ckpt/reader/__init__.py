"""Reading a run from Python. It writes nothing, uses no process group, and imports torch only to read a value."""

from dist_ckpt.reader.run import open_run
from dist_ckpt.reader.saved import SavedCheckpoint

__all__ = ["SavedCheckpoint", "open_run"]
