"""What each cloud's metadata service says about the end of this machine."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import functools
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass

_REQUEST_SECONDS = 2.0
_LINK_LOCAL = "http://169.254.169.254"
_AZURE_ENDINGS = {"Preempt", "Terminate", "Reboot", "Redeploy"}  # a Freeze loses nothing

UNREADABLE = (OSError, http.client.HTTPException, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Notice:
    name: str  # the same at every poll
    ends_at: float | None = None  # when the machine goes, if the cloud says
    may_be_far: bool = False  # whether that can be days ahead


Query = Callable[[], list[Notice]]


class _Aws:
    """IMDSv2 where a token can be had, and IMDSv1 elsewhere."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._headers: dict[str, str] | None = None  # kept, so that a lost token request is waited for only once

    def interruption(self) -> list[Notice]:
        try:
            text = self._instance_action()
        except PermissionError:  # the token has expired, or the instance now requires one
            text = self._instance_action()
        if text is None:
            return []
        action = json.loads(text)
        return [Notice(f"spot {action['action']}", _timestamp(action.get("time")))]

    def _instance_action(self) -> str | None:
        headers, self._headers = self._token() if self._headers is None else self._headers, None
        try:
            text = _fetch_if_present(f"{self._endpoint}/latest/meta-data/spot/instance-action", headers)
        except urllib.error.HTTPError as error:
            if error.code != 401:
                raise
            raise PermissionError(
                "The instance requires an IMDSv2 token, and gave no valid one. In a container, raise the instance's "
                "HttpPutResponseHopLimit to 2."
            ) from None
        self._headers = headers
        return text

    def _token(self) -> dict[str, str]:
        """With a hop limit of 1 the reply never reaches a container, and some proxies refuse the request."""
        with contextlib.suppress(OSError, http.client.HTTPException):
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            return {"X-aws-ec2-metadata-token": _fetch(f"{self._endpoint}/latest/api/token", lifetime, "PUT")}
        return {}


def _gcp(endpoint: str, key: str, ending: str) -> list[Notice]:
    text = _fetch(f"{endpoint}/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"})
    return [Notice(f"{key}: {ending}")] if text.upper() == ending else []


class _Azure:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    def events(self) -> list[Notice]:
        notices = []
        for event in json.loads(self._get("scheduledevents?api-version=2020-07-01"))["Events"]:
            # The events of other machines in the same set arrive too.
            if event["EventType"] in _AZURE_ENDINGS and self._name in map(str.lower, event["Resources"]):
                ends_at = None if event.get("EventStatus") == "Started" else _timestamp(event.get("NotBefore"))
                # The start is a notice of its own: it is the last chance for a job that began during the warning.
                words = event["EventType"], event.get("EventId"), "started" if ends_at is None else "scheduled"
                notices.append(Notice(" ".join(filter(None, words)), ends_at, may_be_far=True))
        return notices

    @functools.cached_property
    def _name(self) -> str:
        return self._get("instance/compute/name?api-version=2021-02-01&format=text").lower()

    def _get(self, path: str) -> str:
        return _fetch(f"{self._endpoint}/metadata/{path}", {"Metadata": "true"})


def _gcp_queries(endpoint: str) -> list[Query]:
    """A live migration, MIGRATE_ON_HOST_MAINTENANCE, loses nothing."""
    endings = {"preempted": "TRUE", "maintenance-event": "TERMINATE_ON_HOST_MAINTENANCE"}
    return [functools.partial(_gcp, endpoint, key, ending) for key, ending in endings.items()]


# For each cloud: its queries at an endpoint, and its usual endpoint.
CLOUDS: dict[str, tuple[Callable[[str], list[Query]], str]] = {
    "aws": (lambda endpoint: [_Aws(endpoint).interruption], _LINK_LOCAL),
    "gcp": (_gcp_queries, "http://metadata.google.internal"),
    "azure": (lambda endpoint: [_Azure(endpoint).events], _LINK_LOCAL),
}


def _timestamp(text: str | None) -> float | None:
    """From RFC 1123 or ISO 8601, in UTC unless it says otherwise. An odd date must not hide its notice."""
    for parse in (email.utils.parsedate_to_datetime, datetime.datetime.fromisoformat):
        with contextlib.suppress(ValueError):
            moment = parse(str(text).removesuffix("Z"))
            return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
    return None


def _fetch(url: str, headers: dict[str, str], method: str = "GET") -> str:
    direct = urllib.request.OpenerDirector()  # no proxy and no redirect: the service is on this machine's own link
    for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        direct.add_handler(handler)
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=_REQUEST_SECONDS) as reply:
        if reply.status != 200:
            raise urllib.error.HTTPError(url, reply.status, reply.reason, reply.headers, None)
        return str(reply.read(1 << 20).decode().strip())


def _fetch_if_present(url: str, headers: dict[str, str]) -> str | None:
    try:
        return _fetch(url, headers)
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return None
