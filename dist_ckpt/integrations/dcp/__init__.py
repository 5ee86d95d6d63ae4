"""Storage for code that calls `dcp.save`, `dcp.async_save` and `dcp.load` itself."""

from dist_ckpt.integrations.dcp.reader import StorageReader
from dist_ckpt.integrations.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
