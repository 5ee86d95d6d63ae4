"""`dist-ckpt resume`: check a run and a new size, show the plan, and start torchrun."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import sys
from typing import Annotated, Any

import typer
from rich import filesize

from dist_ckpt.cli.output import complain, inert, say, say_json, table
from dist_ckpt.errors import EXIT_PREEMPTED, UsageError
from dist_ckpt.launcher.finish import FinishMark
from dist_ckpt.launcher.nodes import Nodes
from dist_ckpt.launcher.plan import SizeCheck, Start, check_sizes, find_start
from dist_ckpt.launcher.script import Script
from dist_ckpt.launcher.torchrun import Launcher
from dist_ckpt.run.run import Run
from dist_ckpt.run.secrets import redact_arguments
from dist_ckpt.storage import open_store

# torchrun takes --nproc_per_node as well as --nproc-per-node.
CONTEXT_SETTINGS: dict[str, Any] = {"token_normalize_func": lambda name: name.replace("_", "-")}

_RNG = {
    "new": "as the script seeds it",
    "same": "every rank continues its own streams",
    "fewer": "the remaining ranks continue their streams",
    "more": "old ranks continue their streams; new ranks get derived ones",
}


def _torchrun_option(name: str, metavar: str, meaning: str = "") -> Any:
    """It can come from the environment, as it can for torchrun."""
    variable = "PET_" + name.upper().replace("-", "_")
    text = f"Passed to torchrun. {meaning}".strip()
    return typer.Option(f"--{name}", metavar=metavar, envvar=variable, show_envvar=False, help=text)


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URL.")],
    script: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- SCRIPT ARGS...]", help="What to run. By default, the recorded command."),
    ] = None,
    world_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Ranks on all nodes together. By default, the saved size.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=0, max=2**62 - 1, metavar="S", help="Roll back to this step, once.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Roll back although the run has obeyed this --step.")] = False,
    allow_empty: Annotated[
        bool, typer.Option("--allow-empty", help="Start fresh if the run has no checkpoint.")
    ] = False,
    backup: Annotated[
        str | None, typer.Option(metavar="LOCATION", help="Also look in the script's backup_to location.")
    ] = None,
    skip_size_check: Annotated[
        bool, typer.Option("--skip-size-check", help="Start although the ranks cannot divide the saved batch.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show the plan; start nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Run the recorded command without asking.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as one line of JSON.")] = False,
    nproc_per_node: Annotated[int | None, typer.Option(min=1, metavar="N", help="Ranks on each node.")] = None,
    nnodes: Annotated[str, _torchrun_option("nnodes", "N|MIN:MAX", "A range makes the job elastic.")] = "1",
    max_restarts: Annotated[int | None, _torchrun_option("max-restarts", "N")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_option("rdzv-endpoint", "HOST:PORT")] = None,
    rdzv_backend: Annotated[str | None, _torchrun_option("rdzv-backend", "NAME")] = None,
    rdzv_id: Annotated[str | None, _torchrun_option("rdzv-id", "ID")] = None,
    rdzv_conf: Annotated[str | None, _torchrun_option("rdzv-conf", "KEY=VALUE,...")] = None,
    local_addr: Annotated[str | None, _torchrun_option("local-addr", "HOST")] = None,
    node_rank: Annotated[int | None, _torchrun_option("node-rank", "N")] = None,
    master_addr: Annotated[str | None, _torchrun_option("master-addr", "HOST")] = None,
    master_port: Annotated[int | None, _torchrun_option("master-port", "PORT")] = None,
) -> None:
    """Check a run and a new size, show the plan, and start torchrun.

    Exits with 75 if the job was preempted and its checkpoint is committed.
    """
    if again and step is None:
        raise UsageError("--again repeats a rollback, so it needs --step.")
    passed = {
        "max-restarts": max_restarts,
        "rdzv-endpoint": rdzv_endpoint,
        "rdzv-backend": rdzv_backend,
        "rdzv-id": rdzv_id,
        "rdzv-conf": rdzv_conf,
        "local-addr": local_addr,
        "node-rank": node_rank,
        "master-addr": master_addr,
        "master-port": master_port,
    }
    with Launcher() as launcher:
        program = Script.typed(script) if script else None
        second = None if backup is None else Run(open_store(backup))
        store = open_store(run)
        start = find_start(Run(store), second, step, again=again, allow_empty=allow_empty)
        saved = start.checkpoint
        nodes = Nodes.checked(nnodes, nproc_per_node, world_size, saved.summary.world_size if saved else None)
        check = check_sizes(saved, nodes.world_sizes) if saved else SizeCheck()
        if check.refusals and not skip_size_check:
            raise UsageError(
                f"{check.refusals[0]} If the script now uses another batch or groups its ranks, pass --skip-size-check."
            )
        program = program or Script.recorded(saved.manifest.provenance.command if saved else None)
        arguments = [*nodes.options(passed), *program.for_torchrun()]
        plan = _plan(start, nodes, check, program, arguments)
        if as_json:
            say_json(plan, one_line=True)
        else:
            say(*_lines(plan))
        if dry_run:
            return
        if program.folder is not None and not (yes or _is_confirmed(program)):
            raise UsageError(
                "The recorded command runs only if you confirm it, so nothing was started. "
                "Pass --yes, or give a script after `--`."
            )
        mark = FinishMark.of(store, rdzv_id, step, program) if nodes.most > 1 else None
        code = launcher.run(arguments, program.folder, start.handoff, mark, [run, backup or ""])
    if code == EXIT_PREEMPTED:
        complain("The job was preempted, and its checkpoint is committed. Run the same command to go on.")
    raise typer.Exit(code)


def _plan(start: Start, nodes: Nodes, check: SizeCheck, program: Script, arguments: list[str]) -> dict[str, Any]:
    saved, step, sizes = start.checkpoint, start.handoff.step, nodes.world_sizes
    old = saved.summary.world_size if saved else None
    return {
        "run": start.handoff.run,
        "checkpoint": saved.folder.url if saved else None,
        "step": saved.summary.step if saved else None,
        "bytes": saved.summary.bytes if saved else 0,
        "nodes_may_be_newer": start.nodes_may_be_newer,
        "saved_world_size": old,
        "world_sizes": sizes,
        "rollback": None if step is None else {"step": step, "already_done": not start.rolls_back},
        "rng": "new" if old is None else "more" if sizes[-1] > old else "same" if sizes == [old] else "fewer",
        "data": [dataclasses.asdict(position) for position in check.positions],
        "skipped": [{"step": one.step, "location": one.location, "problem": one.detail} for one in start.skipped],
        "warnings": check.refusals + check.warnings,
        "command": ["torchrun", *_without_secrets(arguments, program)],
        "recorded_folder": program.folder,
    }


def _without_secrets(arguments: list[str], program: Script) -> list[str]:
    """The plan ends up in logs. A recorded command is shown whole, since it is what the user confirms."""
    return arguments if program.folder is not None else redact_arguments(arguments)


def _lines(plan: dict[str, Any]) -> list[str]:
    sizes, rollback = plan["world_sizes"], plan["rollback"]
    size = sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}, in steps of {sizes[1] - sizes[0]}"
    rows = [("run", plan["run"])]
    rows += [("skipped", f"step {one['step']} is damaged: {one['problem']}") for one in plan["skipped"]]
    if plan["checkpoint"] is None:
        none = "none in the run" if plan["nodes_may_be_newer"] else "none: the job starts fresh"
        rows += [("checkpoint", none), ("world size", size)]
    else:
        rows += [
            ("checkpoint", f"step {plan['step']}, {filesize.decimal(plan['bytes'])}, in {plan['checkpoint']}"),
            ("world size", f"{plan['saved_world_size']} -> {size}"),
            ("RNG", _RNG[plan["rng"]]),
        ]
        rows += [("data", _position_text(one)) for one in plan["data"]] or [
            ("data", "no ElasticDataLoader or ElasticStream was saved, so the position is up to the script")
        ]
    if plan["nodes_may_be_newer"]:
        since = " from after this rollback" if rollback else ""
        rows.append(("nodes", f"may hold a newer checkpoint{since}; if they do, the job resumes from that one"))
    if rollback and rollback["already_done"]:
        done = f"the run has gone back to step {rollback['step']} already and goes on from its latest checkpoint"
        rows.append(("rollback", f"{done}; --again goes back once more"))
    elif rollback:
        rows.append(("rollback", f"to step {rollback['step']}, once: after the next commit, restarts use the latest"))
    rows += [("warning", warning) for warning in plan["warnings"]]
    rows.append(("command", shlex.join(plan["command"])))
    if plan["recorded_folder"] is not None:
        rows.append(("", f"as recorded in the checkpoint, to run in {plan['recorded_folder']}"))
    return table(rows)


def _position_text(position: dict[str, Any]) -> str:
    if "accumulation" in position:
        steps = " or ".join(map(str, position["accumulation"]))
        text = "the Trainer was saved with a global batch of {global_batch_size:,}, and {per_device:,} on each device"
        return text.format(**position) + (f"; gradient_accumulation_steps will be {steps}" if steps else "")
    if "lanes" in position:
        passes = ", ".join(f"{least}" if least == most else f"{least} to {most}" for least, most in position["passes"])
        return (
            "{name!r} goes on after {steps:,} global batches, saved with a global batch of {global_batch_size:,} "
            "in {lanes:,} lanes; completed passes by source: {}"
        ).format(passes, **position)
    return (
        "{name!r} goes on in epoch {epoch} after {consumed:,} of {length:,} samples, "
        "saved with a global batch of {global_batch_size:,}"
    ).format(**position)


def _is_confirmed(program: Script) -> bool:
    question = inert(f"This command comes from the checkpoint: {shlex.join(program.arguments)}")
    with contextlib.suppress(typer.Abort):  # the end of input
        return bool(sys.stdin and sys.stdin.isatty()) and typer.confirm(f"{question}\nRun it?", err=True)
    return False
