"""`dist-ckpt export`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json, table
from dist_ckpt.errors import UsageError

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint
    from dist_ckpt.tools.export.options import Exported

_SHARD_SIZE = "5GB"


class Format(str, enum.Enum):
    SAFETENSORS = "safetensors"
    TORCH = "torch"
    DCP = "dcp"


class Dtype(str, enum.Enum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


def export(
    location: options.Location,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A local folder; for --format torch, a file.")],
    kind: Annotated[
        Format, typer.Option("--format", help="safetensors holds the model's weights; the others, all objects.")
    ] = Format.SAFETENSORS,
    step: options.Step = "latest",
    only: options.Only = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Cast the floating-point weights.")] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="safetensors: split into files of at most this size.")
    ] = _SHARD_SIZE,
    copy_tied: Annotated[
        bool, typer.Option("--copy-tied", help="safetensors: write a tied weight under each of its names.")
    ] = False,
    rank: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Whose copy to take of state that differs between ranks.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Write safetensors, a torch.save file or a stock DCP folder."""
    from dist_ckpt.run.search import with_checkpoint
    from dist_ckpt.tools.export.destination import local_path
    from dist_ckpt.tools.export.options import ExportOptions

    which, shard_bytes = options.parse_step(step), options.parse_size(max_shard_size, "--max-shard-size")
    if kind is not Format.SAFETENSORS and (copy_tied or max_shard_size != _SHARD_SIZE):
        raise UsageError("--max-shard-size and --copy-tied apply only to --format safetensors.")
    export_options = ExportOptions(
        local_path(out), tuple(dict.fromkeys(only or ())), dtype.value if dtype else None, rank, overwrite
    )

    def write(checkpoint: Checkpoint) -> tuple[Checkpoint, Exported]:
        if kind is Format.SAFETENSORS:
            from dist_ckpt.tools.export.weights import export_weights

            return checkpoint, export_weights(
                checkpoint, export_options, progress_bar, max_shard_bytes=shard_bytes, copy_tied=copy_tied
            )
        from dist_ckpt.tools.export.torch_formats import export_dcp, export_torch

        return checkpoint, (export_dcp if kind is Format.DCP else export_torch)(
            checkpoint, export_options, progress_bar
        )

    with options.unwinding_on_sigterm():
        checkpoint, done = with_checkpoint(options.open_location(location, storage_options, timeout), which, write)
    if as_json:
        files = [{"path": str(path), "bytes": size} for path, size in done.files.items()]
        head = {"step": checkpoint.summary.step, "location": checkpoint.folder.url, "format": kind.value}
        say_json({**head, "tensors": done.tensors, "tied": done.tied, "files": files})
        return
    say(f"Exported {count_text(done.tensors, 'tensor')} of step {checkpoint.summary.step}:")
    say(*table([(filesize.decimal(size), path) for path, size in done.files.items()], right=[0], indent="  "))
    say(*(f"{name} is tied to {first}, and is stored under that name alone." for name, first in done.tied.items()))
