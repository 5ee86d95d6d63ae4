"""`dist-ckpt export`."""

from __future__ import annotations

import dataclasses
import enum
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json, table
from dist_ckpt.errors import UsageError, require_seconds
from dist_ckpt.format.dtypes import FLOAT_SPELLINGS

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint
    from dist_ckpt.tools.export.options import Exported, ExportOptions

_SHARD_SIZE = "5GB"


class Format(str, enum.Enum):
    SAFETENSORS = "safetensors"
    HF = "hf"
    TORCH = "torch"
    DCP = "dcp"


Dtype = enum.Enum("Dtype", {name: name for name in FLOAT_SPELLINGS}, type=str)  # type: ignore[misc]


def export(
    location: options.Location,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A path or a URL: a folder, or for --format torch a file.")],
    kind: Annotated[
        Format,
        typer.Option(
            "--format", help="safetensors: a model's weights. hf: a folder for from_pretrained. Others: all objects."
        ),
    ] = Format.SAFETENSORS,
    step: options.Step = "latest",
    only: options.Only = None,
    dtype: Annotated[Dtype | None, typer.Option(case_sensitive=False, help="Cast the floating-point weights.")] = None,
    average_last: Annotated[
        int, typer.Option(metavar="N", min=1, help="Export the mean of the last N checkpoints up to --step.")
    ] = 1,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="safetensors, hf: split into files of at most this size.")
    ] = _SHARD_SIZE,
    copy_tied: Annotated[
        bool, typer.Option("--copy-tied", help="safetensors, hf: write a tied weight under each of its names.")
    ] = False,
    rank: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Whose copy to take of state that differs between ranks.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    source_options: Annotated[
        list[str] | None, typer.Option("--src-option", metavar="KEY=VALUE", help="A storage option for RUN alone.")
    ] = None,
    target_options: Annotated[
        list[str] | None, typer.Option("--dst-option", metavar="KEY=VALUE", help="A storage option for OUT alone.")
    ] = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Write safetensors, a Hugging Face folder, a torch.save file or a stock DCP folder."""
    from dist_ckpt.run.search import with_checkpoint
    from dist_ckpt.storage import open_store
    from dist_ckpt.tools.export.average import earlier_checkpoints
    from dist_ckpt.tools.export.options import ExportOptions

    which, shard_bytes = options.parse_step(step), options.parse_size(max_shard_size, "--max-shard-size")
    if kind in (Format.TORCH, Format.DCP) and (copy_tied or max_shard_size != _SHARD_SIZE):
        raise UsageError("--max-shard-size and --copy-tied apply only to --format safetensors and hf.")
    for_source, for_target = ([*(storage_options or ()), *(own or ())] for own in (source_options, target_options))
    target = open_store(out, options.parse_storage_options(for_target), require_seconds("--timeout", timeout))
    cast = FLOAT_SPELLINGS[dtype.value] if dtype else None
    asked = ExportOptions(target, tuple(dict.fromkeys(only or ())), cast, rank, overwrite)

    def write(checkpoint: Checkpoint) -> tuple[Checkpoint, list[int], Exported]:
        earlier = tuple(earlier_checkpoints(run, checkpoint, average_last))
        done = _write(kind, checkpoint, dataclasses.replace(asked, earlier=earlier), shard_bytes, copy_tied)
        return checkpoint, sorted(one.summary.step for one in (checkpoint, *earlier)), done

    with options.unwinding_on_sigterm():
        run = options.open_location(location, for_source, timeout)
        checkpoint, steps, done = with_checkpoint(run, which, write)
    if as_json:
        files = [{"path": path, "bytes": size} for path, size in done.files.items()]
        head = {"step": checkpoint.summary.step, "location": checkpoint.folder.url, "format": kind.value}
        mean = {"averaged_steps": steps} if len(steps) > 1 else {}
        say_json({**head, **mean, "tensors": done.tensors, "tied": done.tied, "files": files})
        return
    origin = f"of step {steps[0]}" if len(steps) == 1 else f"averaged over steps {', '.join(map(str, steps))}"
    say(f"Exported {count_text(done.tensors, 'tensor')} {origin}:")
    say(*table([(filesize.decimal(size), path) for path, size in done.files.items()], right=[0], indent="  "))
    say(*(f"{name} is tied to {first}, and is stored under that name alone." for name, first in done.tied.items()))


def _write(kind: Format, checkpoint: Checkpoint, asked: ExportOptions, shard_bytes: int, copy_tied: bool) -> Exported:
    if kind in (Format.TORCH, Format.DCP):
        from dist_ckpt.tools.export.torch_formats import export_dcp, export_torch  # imports torch

        return (export_dcp if kind is Format.DCP else export_torch)(checkpoint, asked, progress_bar)
    from dist_ckpt.tools.export.pretrained import export_pretrained
    from dist_ckpt.tools.export.weights import export_weights

    write = export_pretrained if kind is Format.HF else export_weights
    return write(checkpoint, asked, progress_bar, max_shard_bytes=shard_bytes, copy_tied=copy_tied)
