"""One small interface over local folders, S3 and any other fsspec URL."""

from dist_ckpt.storage.base import Store
from dist_ckpt.storage.locations import Location, open_store

__all__ = ["Location", "Store", "open_store"]
