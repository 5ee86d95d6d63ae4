"""Saving and resuming `Trainer.fit`."""

import importlib.util

if importlib.util.find_spec("lightning") is None:
    raise ImportError("dist_ckpt.integrations.lightning needs Lightning: pip install 'dist_ckpt[lightning]'.")

from dist_ckpt.integrations.lightning.callback import ElasticCheckpoint

__all__ = ["ElasticCheckpoint"]
