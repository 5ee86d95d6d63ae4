"""SIGTERM and SIGUSR1 as requests to save and stop."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from dist_ckpt.events import log

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_watches: list[SignalWatch] = []
_previous: dict[int, Any] = {}
_forking = threading.local()
_is_unanswered = False  # whether the process was asked to stop, and no watch has acted on it


class SignalWatch:
    """All watches of a process share one handler, so they may end in any order."""

    def __init__(self) -> None:
        self.received = False
        self._has_started = False

    def start(self) -> None:
        if self._has_started:
            return
        if threading.current_thread() is threading.main_thread():
            if self not in _watches:  # an interrupted start is done again
                _watches.append(self)
            for number in SIGNALS:
                if _previous.setdefault(number, signal.getsignal(number)) == signal.getsignal(number):
                    signal.signal(number, _on_signal)
        else:
            log.warning("Only the main thread can catch signals, so SIGTERM will end this job without a save.")
        if _is_unanswered:
            self.received = True
        self._has_started = True

    def hand_on(self) -> None:
        """Ask the next watch that starts to stop."""
        _set_unanswered(True)

    def answer(self) -> None:
        self.received = False
        _set_unanswered(False)

    def stop(self) -> None:
        if self in _watches:
            _watches.remove(self)
            if not _watches and threading.current_thread() is threading.main_thread():
                _put_back()


def _set_unanswered(value: bool) -> None:
    global _is_unanswered
    _is_unanswered = value


def _on_signal(number: int, frame: FrameType | None) -> None:
    for watch in _watches:
        watch.received = True
        watch.hand_on()
    previous = _previous.get(number)
    if callable(previous):
        with contextlib.suppress(SystemExit if _watches else ()):  # type: ignore[arg-type]  # we exit too, after saving
            previous(number, frame)


def _put_back() -> None:
    for number, previous in list(_previous.items()):
        if signal.getsignal(number) is _on_signal:  # a handler that was set after ours stays
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
        del _previous[number]


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """Processes started in this block inherit the signals blocked, until they call `shield_worker`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(trainer: int | None = None) -> None:
    """Make a data-loading worker obey these signals only when its trainer sends them.

    A worker that died with the whole process group would crash the trainer before it could save. One that
    ignored them would hang the trainer's exit, which ends workers with SIGTERM.
    """
    if any(thread.name == "dist_ckpt-shield" for thread in threading.enumerate()):
        return
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell the sender; leaving the group covers torchrun
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        return
    parent = os.getppid()  # which may be a fork server
    trainer = trainer or getattr(multiprocessing.parent_process(), "pid", parent)

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(SIGNALS)
            if (received.si_signo == signal.SIGTERM and received.si_pid == trainer) or os.getppid() != parent:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=listen, name="dist_ckpt-shield", daemon=True).start()


def _before_fork() -> None:
    """Any DataLoader's workers are shielded while we watch, not only ElasticDataLoader's."""
    _forking.mask = None
    frame = inspect.currentframe() if _watches else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(("torch.utils.data.", "torchdata.")):
            _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            return
        frame = frame.f_back


def _after_fork_in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _watches.clear()
    _set_unanswered(False)
    _put_back()
    if _forking.mask is not None:
        shield_worker(os.getppid())  # multiprocessing still names the trainer's own parent


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
