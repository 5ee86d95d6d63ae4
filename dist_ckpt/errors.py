"""Every error the library raises. Each holds one message, so that it can cross ranks as plain data."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

EXIT_PREEMPTED = 75  # EX_TEMPFAIL


class CheckpointError(Exception):
    """The base class of every error that dist_ckpt raises.

    When a `Checkpointer` call fails on one rank, every rank raises the same error, and its message names that rank
    and the cause. An argument of the wrong type is the exception: only the rank that passed it raises, at once.
    `Preempted` is not a `CheckpointError`, because it reports an orderly stop.

    Example:
        try:
            ckpt.save(step)
        except CheckpointError as error:
            print(f"Step {step} was not saved: {error}")
            raise
    """


class UsageError(CheckpointError, ValueError):
    """An argument is invalid, or the calls were made in an order that cannot work. This is also a `ValueError`.

    Common causes are an option outside its range, ranks that pass different locations, a call on a closed
    `Checkpointer`, and a save into a run that already has checkpoints without a `restore()` before it. The message
    says what to change.

    Example:
        try:
            loader = ElasticDataLoader(dataset, global_batch_size=100)
        except UsageError as error:
            print(error)  # On 8 ranks, the message lists the world sizes that divide 100.
    """


class DivergedError(UsageError):
    """A run and its backup hold histories that have parted, and only you can say which one counts.

    Both were trained on, and neither job knew of the other's checkpoints. The message names the newest checkpoint of
    each. Nothing has been changed or deleted.

    Example:
        try:
            ckpt.restore()
        except DivergedError:
            ckpt.restore(source="s3://bucket/run/step-00009000-g2-7")  # the next save supersedes the other history
    """


class CheckpointNotFoundError(CheckpointError):
    """The checkpoint that was asked for does not exist.

    `Checkpointer.restore` raises this when the run has no checkpoint of the given step, when it has no best
    checkpoint, or when `source` has no checkpoint. A plain `restore()` of an empty run returns None instead.
    `StorageReader.read_metadata` raises it when nothing has been committed at its location.

    Example:
        try:
            ckpt.restore("best")
        except CheckpointNotFoundError:
            ckpt.restore("latest")
    """


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's files are missing, fail their checksums, or belong to another checkpoint.

    A restore of the latest checkpoint passes over a damaged one with a warning, so it raises this only when no
    sound checkpoint is left to fall back to. A restore of a given step or of "best" never falls back to another
    step. `dist-ckpt verify RUN --all` names each damaged file.

    Example:
        try:
            ckpt.restore(500)
        except CorruptCheckpointError as error:
            print(f"Step 500 is damaged: {error}")
            ckpt.restore(400)
    """


class FormatVersionError(CheckpointError):
    """The checkpoint was written in a newer format than this release of dist_ckpt can read.

    Upgrade dist_ckpt to read it. Such a checkpoint does not count as damaged, so a restore does not fall back to an
    older one, and retention does not delete it.

    Example:
        try:
            ckpt.restore()
        except FormatVersionError as error:
            raise SystemExit(f"This machine needs a newer dist_ckpt: {error}")
    """


class StateMismatchError(CheckpointError):
    """The checkpoint does not match the objects in the state, or replicated state differs between ranks.

    A restore raises this before it changes any object, for instance when names, shapes or dtypes differ, or when a
    `PerRank` object has no rule for a new world size. The `only`, `allow_missing`, `allow_extra` and `allow_cast`
    options of `Checkpointer.restore` accept differences that you intend. A save raises it when a parameter that
    should be the same on all ranks is not.

    Example:
        try:
            ckpt.restore()
        except StateMismatchError as error:
            print(error)  # The message names what differs, such as a layer that was added to the model.
            ckpt.restore(allow_missing=True)
    """


class StepMismatchError(CheckpointError):
    """The ranks disagree about the current step, or the files of a checkpoint disagree about its step.

    During a save, this usually means that the ranks passed different steps, or that one rank took more optimizer
    steps than another. When a checkpoint is read, it means that its folder was renamed inside the run, or that it
    holds files from different saves.

    Example:
        try:
            ckpt.save(step)  # Every rank must pass the same step.
        except StepMismatchError as error:
            print(f"The ranks are out of step: {error}")
            raise
    """


class UnsupportedStateError(CheckpointError):
    """The state contains something that dist_ckpt could not restore, so it refuses to save it.

    The message gives the path of the value within the state. Checkpoints contain no pickles, so an instance of your
    own class needs either `register_type`, or `state_dict` and `load_state_dict` methods. A plain `DataLoader` is
    refused too, and so is a bare number or string at the top of the state, which could not be restored in place.

    Example:
        try:
            Checkpointer("runs/gpt", {"model": model, "tokens_seen": 0})
        except UnsupportedStateError:
            progress = {"tokens_seen": 0}  # A dict can be restored in place.
            ckpt = Checkpointer("runs/gpt", {"model": model, "progress": progress})
    """


class PartialRestoreError(CheckpointError):
    """A restore failed after it had begun to change the objects in the state.

    The objects may now hold a mixture of old and restored values, so do not train with them. This can happen when
    an object's own `load_state_dict` raises, or when storage fails in the second pass of a restore that reads twice.
    The `Checkpointer` refuses to save, with this same error, until a restore of the whole state succeeds.

    Example:
        try:
            ckpt.restore()
        except PartialRestoreError:
            ckpt.restore()  # If this attempt succeeds, the state is whole again.
    """


class FencedError(CheckpointError):
    """A newer job has taken over the run, so this job may no longer save to it.

    A job takes a run over the first time it saves or calls `maybe_save`. An older job that is still alive, for
    instance after a scheduler has started its replacement, gets this error and should exit. This keeps the
    checkpoints of two jobs from being mixed. Jobs that are meant to run side by side need different locations.

    Example:
        try:
            ckpt.maybe_save(step)
        except FencedError:
            raise SystemExit("Another job is now training this run.")
    """


class StorageError(CheckpointError):
    """The filesystem or object store refused a request, or did not answer in time.

    Common causes are a full disk, missing permissions, and a wrong bucket, endpoint or credential. Requests to an
    object store or a network mount have already been retried where that could help. A failed save leaves the earlier
    checkpoints as they were, and the job may save again. The failure of a background save is raised by the next call
    to the `Checkpointer`, or on leaving its `with` block.

    Example:
        try:
            ckpt.save(step)
        except StorageError as error:
            print(f"Training goes on without a checkpoint of step {step}: {error}")
    """

    is_full = False  # whether the cause is a lack of space


class MissingFileError(StorageError):
    """The store answered that a file does not exist."""


class RankLostError(CheckpointError):
    """Another rank died, or did not answer within the `timeout` of the `Checkpointer`.

    The `Checkpointer` cannot be used after this error. Let the process exit and restart the job, which then resumes
    from the last committed checkpoint. If the rank was only slow, for instance in a long evaluation, raise `timeout`.
    The constructor also raises this when the ranks cannot connect, which `GLOO_SOCKET_IFNAME` usually mends.

    Example:
        try:
            ckpt.maybe_save(step)
        except RankLostError as error:
            raise SystemExit(f"The job must be restarted: {error}")
    """


class Preempted(SystemExit):
    """The job was asked to stop, and its last step has been saved.

    `Checkpointer.maybe_save` raises this on every rank after any rank has received SIGTERM, SIGUSR1 or a cloud's
    preemption notice, once the checkpoint is committed. It is a `SystemExit`, so `except Exception` does not catch
    it. If you let it pass, the process exits with code 75, which tells a scheduler to run the job again.

    Args:
        step: The step of the committed checkpoint. It is kept as the attribute `step`.

    Example:
        try:
            ckpt.maybe_save(step)
        except Preempted as stop:
            print(f"The next job will resume from step {stop.step}.")
            raise  # Keep the exit code 75.
    """

    def __init__(self, step: int) -> None:
        super().__init__(EXIT_PREEMPTED)
        self.step = step


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items as text, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def require_int(name: str, value: object, minimum: int) -> int:
    """Accept what can index a list (NumPy and torch integers too), except bool."""
    try:
        number: int = value.__index__()  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        number = minimum - 1
    if isinstance(value, bool) or not minimum <= number < 2**62:
        raise UsageError(f"{name} must be an integer from {minimum} to 2**62, not {value!r}.")
    return number


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1e9:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)
