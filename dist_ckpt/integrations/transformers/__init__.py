"""Saving and resuming the `Trainer` of transformers."""

import importlib.util

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    raise ImportError(
        "dist_ckpt.integrations.transformers needs transformers and Accelerate: pip install 'dist_ckpt[transformers]'."
    )

from dist_ckpt.integrations.transformers.attaching import attach

__all__ = ["attach"]
