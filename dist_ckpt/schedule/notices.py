"""Watching a cloud's metadata service for a preemption notice. Off unless asked for."""

from __future__ import annotations

import http.client
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field

from dist_ckpt.errors import UsageError, require_seconds
from dist_ckpt.events import log

_REQUEST_SECONDS = 2.0
_LINK_LOCAL = "http://169.254.169.254"
_AZURE_ENDINGS = {"Preempt", "Terminate", "Reboot", "Redeploy"}  # a Freeze loses nothing


@dataclass(frozen=True)
class CloudNotice:
    """Tells a `Checkpointer` how to watch for a cloud's announcement that this machine will be preempted.

    A cloud announces a preemption on its metadata service before it sends any signal. Given a `CloudNotice` as
    `notice=`, the `Checkpointer` polls that service from one rank of each machine, and treats a notice like SIGTERM:
    `maybe_save` commits a checkpoint and raises `Preempted`. `notice="aws"` is short for `notice=CloudNotice("aws")`.

    If the service does not answer, one warning is logged and polling goes on. A notice that is already showing when
    the job starts is logged and ignored, because obeying it would restart the job in a loop.

    Args:
        cloud: The cloud that the job runs on: "aws", "gcp" or "azure".
        endpoint: The base URL of the metadata service, beginning with http:// or https://. By default it is the
            cloud's standard address.
        every_seconds: The pause between two polls, in seconds.

    Raises:
        UsageError: `cloud` is not one of the three names, `endpoint` is not such a URL, or `every_seconds` is not a
            positive number.

    Example:
        notice = CloudNotice("aws", every_seconds=5)
        with Checkpointer("s3://bucket/gpt", state, every_seconds=600, notice=notice) as ckpt:
            restored = ckpt.restore()
            for step in range(restored.step + 1 if restored else 1, 10_001):
                train_one_step()
                ckpt.maybe_save(step)
    """

    cloud: str
    endpoint: str | None = field(default=None, kw_only=True)
    every_seconds: float = field(default=2.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.cloud not in _CLOUDS:
            raise UsageError(f'The cloud must be "aws", "gcp" or "azure", not {self.cloud!r}.')
        if self.endpoint is not None and not str(self.endpoint).startswith(("http://", "https://")):
            raise UsageError(f"The endpoint must be a URL such as http://127.0.0.1:8080, not {self.endpoint!r}.")
        require_seconds("every_seconds", self.every_seconds)


def _fetch(url: str, headers: dict[str, str], method: str = "GET") -> str:
    direct = urllib.request.OpenerDirector()  # no proxy and no redirect: the service is on this machine's own link
    for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        direct.add_handler(handler)
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=_REQUEST_SECONDS) as reply:
        if reply.status != 200:
            raise urllib.error.HTTPError(url, reply.status, reply.reason, reply.headers, None)
        return str(reply.read(1 << 20).decode().strip())


def _aws(endpoint: str) -> set[str]:
    token = _fetch(f"{endpoint}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    try:
        text = _fetch(f"{endpoint}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return set()
        raise
    action = json.loads(text)
    return {f"{action['action']} at {action['time']}"}


def _gcp(endpoint: str) -> set[str]:
    text = _fetch(f"{endpoint}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
    return {"preempted"} if text.upper() == "TRUE" else set()


def _azure(endpoint: str) -> set[str]:
    headers = {"Metadata": "true"}
    events = json.loads(_fetch(f"{endpoint}/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
    endings = [event for event in events if event["EventType"] in _AZURE_ENDINGS]
    if not endings:
        return set()
    # The events of other machines in the same set arrive too.
    name = _fetch(f"{endpoint}/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers).lower()
    mine = [event for event in endings if name in (resource.lower() for resource in event["Resources"])]
    return {f"{event['EventType']} {event.get('EventId', '')}".strip() for event in mine}


_CLOUDS: dict[str, tuple[Callable[[str], set[str]], str]] = {
    "aws": (_aws, _LINK_LOCAL),
    "gcp": (_gcp, "http://metadata.google.internal"),
    "azure": (_azure, _LINK_LOCAL),
}


class NoticeWatch:
    """A notice that is already up when the job starts is ignored: obeying it would restart the job in a loop."""

    def __init__(self, notice: CloudNotice) -> None:
        self.received = False
        self._notice = notice
        self._stopped = threading.Event()
        self._has_warned = False
        self._old: set[str] | None = None  # until the service first answers
        self._look()
        threading.Thread(target=self._watch, name="dist_ckpt-notice", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self.received and not self._stopped.wait(self._notice.every_seconds):
            self._look()

    def _look(self) -> None:
        shown = self._poll()
        if shown is None:
            return
        if self._old is None:
            self._old = shown
            if shown:
                log.warning("This machine already shows a preemption notice (%s). Training goes on.", min(shown))
        self.received = bool(shown - self._old)
        self._old &= shown

    def _poll(self) -> set[str] | None:
        ask, usual = _CLOUDS[self._notice.cloud]
        try:
            return ask((self._notice.endpoint or usual).rstrip("/"))
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError, AttributeError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("Cannot read %s's preemption notice, and will keep trying: %r", self._notice.cloud, error)
            return None
