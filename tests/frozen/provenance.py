"""Keeps a machine's paths out of the runs that the current code freezes."""

from dist_ckpt.format.manifest import Provenance
from dist_ckpt.protocol.settings import Settings


def store_none():
    """For the rest of the process, so no test may call it."""
    checked = Settings.checked
    Settings.checked = lambda options: checked(options)._replace(provenance=Provenance)
