"""A checkpoint as a `torch.save` file or a stock DCP folder. Both hold the exported state in memory."""

from __future__ import annotations

import dataclasses
import re

import torch

from dist_ckpt.errors import CheckpointError, StorageError, UsageError, some
from dist_ckpt.events import Meter, log
from dist_ckpt.format.keys import is_chosen
from dist_ckpt.sources import contents
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.tools.export.average import averaged
from dist_ckpt.tools.export.destination import Destination
from dist_ckpt.tools.export.options import Exported, ExportOptions
from dist_ckpt.tools.export.selection import entries_of, modules_of
from dist_ckpt.tools.export.state import PlainState


def export_torch(checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> Exported:
    name = options.out.name
    if (folder := options.out.parent()).root == options.out.root:
        raise UsageError(f"--format torch writes one file. Give its name, such as {folder.url_of('state.pt')}.")
    destination = Destination(folder, re.escape(name), [name], overwrite=options.overwrite, is_one_file=True)
    plain = _plain_state(checkpoint, options, meter, by_name=False)
    state = plain.build()
    with destination.staging() as staged, staged.local_folder() as stage:
        try:
            with open(stage / name, "wb") as file:
                torch.save(state, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise StorageError(f"Cannot write {options.out.url}: {error.__context__ or error}.") from error
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(stage / name):
            log.warning(
                "%s does not load with weights_only=True, because the state has: %s. --only can leave objects out.",
                options.out.url,
                some(sorted(unsafe)),
            )
    return Exported(destination.files, len(plain.tensors))


def export_dcp(checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> Exported:
    import torch.distributed.checkpoint as dcp  # slow, and the other formats do without

    from dist_ckpt.dcp.calls import call_alone

    files = r"\.metadata|__[0-9]+_[0-9]+\.distcp"
    destination = Destination(options.out, files, [".metadata"], overwrite=options.overwrite)
    plain = _plain_state(checkpoint, options, meter, by_name=True)
    state = plain.build()
    with destination.staging() as staged, staged.local_folder() as stage:
        try:
            call_alone(dcp.save, state, storage_writer=dcp.FileSystemWriter(stage))
        except OSError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"DCP cannot save this state: {error}. Leave objects out with --only, or use --format torch."
            ) from error
    return Exported(destination.files, len(plain.tensors))


def _plain_state(checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, by_name: bool) -> PlainState:
    """A mean holds modules alone: no optimizer's state or data position belongs to averaged weights."""
    if options.earlier:
        contents.require_names([checkpoint], options.only)
        chosen = [key for key in checkpoint.contents.objects if is_chosen(key, options.only or None)]
        modules = tuple(key for key in modules_of(checkpoint) if key in chosen)
        others = [key for key in chosen if not any(is_chosen(module, [key]) for module in modules)]
        if not modules or (others and options.only):
            raise UsageError(
                f"In this format --average-last takes only modules, and not {some(others or options.only)}. "
                "Name modules with --only. --format safetensors can also average a dict of tensors."
            )
        if others:
            log.warning("Only modules are averaged, so these are left out: %s.", some(others))

        def select(one: Checkpoint) -> dict[str, str]:
            entries = {module: entries_of(one, module, options.rank).keys for module in modules}
            return {f"{module}/{name}": key for module, keys in entries.items() for name, key in keys.items()}

        checkpoint, options = averaged(checkpoint, select, options), dataclasses.replace(options, only=modules)
    return PlainState(checkpoint, options, meter, by_name=by_name)
