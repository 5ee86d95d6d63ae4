"""What a failed lookup raises. Users catch these by their bases."""

from __future__ import annotations

from dist_ckpt.errors import CheckpointNotFoundError, UsageError


class NotInRunError(CheckpointNotFoundError, KeyError):
    """The run has no such checkpoint."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class InvalidKeyError(UsageError, KeyError):
    """A checkpoint has no such key, or the key could not name anything."""

    __str__ = Exception.__str__
