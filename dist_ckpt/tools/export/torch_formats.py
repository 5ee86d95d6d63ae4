"""A checkpoint as a `torch.save` file or a stock DCP folder. Both hold the exported state in memory."""

from __future__ import annotations

import re

import torch

from dist_ckpt.errors import CheckpointError, StorageError, some
from dist_ckpt.events import Meter, log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.tools.export.destination import Destination
from dist_ckpt.tools.export.options import Exported, ExportOptions
from dist_ckpt.tools.export.state import PlainState


def export_torch(checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> Exported:
    name = options.out.name
    destination = Destination(options.out.parent, re.escape(name), [name], overwrite=options.overwrite)
    plain = PlainState(checkpoint, options, meter, by_name=False)
    state = plain.build()
    with destination.staging() as stage:
        try:
            with open(stage / name, "wb") as file:
                torch.save(state, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise StorageError(f"Cannot write {options.out}: {error.__context__ or error}.") from error
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(stage / name):
            log.warning(
                "%s does not load with weights_only=True, because the state has: %s. --only can leave objects out.",
                options.out,
                some(sorted(unsafe)),
            )
    return Exported(destination.files, len(plain.tensors))


def export_dcp(checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> Exported:
    import torch.distributed.checkpoint as dcp  # slow, and the other formats do without

    from dist_ckpt.dcp.calls import call_alone

    files = r"\.metadata|__[0-9]+_[0-9]+\.distcp"
    destination = Destination(options.out, files, [".metadata"], overwrite=options.overwrite)
    plain = PlainState(checkpoint, options, meter, by_name=True)
    state = plain.build()
    with destination.staging() as stage:
        try:
            call_alone(dcp.save, state, storage_writer=dcp.FileSystemWriter(stage))
        except OSError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"DCP cannot save this state: {error}. Leave objects out with --only, or use --format torch."
            ) from error
    return Exported(destination.files, len(plain.tensors))
