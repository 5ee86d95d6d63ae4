"""How long a failing call to a store is tried again. Each kind of store says which of its errors may pass."""

from __future__ import annotations

import enum
import math
import random
import time

from dist_ckpt.events import log

FIRST_CONTACT_SECONDS = 8.0  # for a store that has never answered, whose address is most likely mistyped
_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 10.0  # of retrying, before the first warning
_WARNING_INTERVAL = 60.0
_SAME_OUTAGE_SECONDS = 5.0
_jitter = random.SystemRandom()  # the global generator belongs to the training run


class Outlook(enum.Enum):
    """What an error says about another try."""

    FINAL = enum.auto()
    PASSING = enum.auto()  # the store itself has reported trouble, such as throttling
    NO_CONTACT = enum.auto()  # an outage, or else a wrong address


class Contact:
    """How a store has behaved so far. All views of the store share it."""

    def __init__(self) -> None:
        self.has_worked = False
        self.is_vouched_for = False  # another rank has reached it, or it has reported trouble in its own words
        self._warned_at = -math.inf
        # In the present outage: how long a call has waited in vain, when it gave up, and when the last call did.
        self._gave_up_after, self._gave_up_at, self._last_gave_up_at = 0.0, -math.inf, -math.inf

    @property
    def is_known(self) -> bool:
        return self.has_worked or self.is_vouched_for

    def note_success(self) -> None:
        self.has_worked, self._gave_up_after = True, 0.0

    def pause(self, outlook: Outlook, tries: int, started: float, deadline: float) -> float | None:
        """The wait before the next try of a call, or None to give up."""
        if outlook is Outlook.FINAL:
            return None
        self.is_vouched_for |= outlook is Outlook.PASSING
        now = time.monotonic()
        left = started + self._patience(outlook, started, deadline) - now
        if left > 0:
            return min(left, min(_LONGEST_PAUSE, 0.05 * 2.0 ** min(tries, 10)) * _jitter.uniform(0.5, 1.0))
        if not self._follows_failure(max(started, self._gave_up_at), deadline):  # or it ran beside the first
            self._gave_up_at, self._gave_up_after = now, now - started
        self._last_gave_up_at = now
        return None

    def warn(self, failure: Exception, started: float, deadline: float) -> None:
        """Without this, a job that waits out an outage would look as if it hung."""
        now = time.monotonic()
        if now - started >= _QUIET_SECONDS and now - self._warned_at >= _WARNING_INTERVAL:
            self._warned_at = now
            log.warning("%s Trying again for up to %.0f s more.", failure, started + deadline - now)

    def _patience(self, outlook: Outlook, started: float, deadline: float) -> float:
        if outlook is Outlook.NO_CONTACT and not self.is_known:
            return min(_whole(deadline), 1.0 if self._gave_up_after else FIRST_CONTACT_SECONDS)
        return deadline / 10 if self._follows_failure(started, deadline) else _whole(deadline)

    def _follows_failure(self, started: float, deadline: float) -> bool:
        """The calls that clear up after a failed one must not each wait out the same outage again."""
        is_same_outage = self._gave_up_at <= started < self._last_gave_up_at + _SAME_OUTAGE_SECONDS
        return is_same_outage and self._gave_up_after >= _whole(deadline)


def _whole(deadline: float) -> float:
    return deadline - min(1.0, deadline / 10)  # the last try must have time to fail with its own cause
