"""Saving and resuming what an `Accelerator` has prepared."""

from dist_ckpt.integrations.accelerate.prepared import state_of

__all__ = ["state_of"]
