"""A driver's URL in parts, each as it was typed."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dist_ckpt.errors import UsageError

AZURE_SCHEMES = ("az", "abfs", "abfss")
GCS_SCHEMES = ("gs", "gcs")
SFTP_SCHEMES = ("sftp", "ssh")

_LINKS = r"(?:[\w+.-]+::)*"
_URL = re.compile(rf"({_LINKS})([A-Za-z][\w+.-]*)://(.*?)(::{_LINKS}[A-Za-z][\w+.-]*://.*)?", re.DOTALL)
_SAS_TOKEN = re.compile(r"\?((?:[^?&]*&)*sig=.*)", re.DOTALL)
_PASSWORD = re.compile(r"(?<!github)://?[^/:]*:([^/]*)@", re.IGNORECASE)  # GitHub's is the repository's name
_PASSWORD_WITH_SLASH = re.compile(r"://[^/:@\[]*:(?!\d*/|:)[^/@]*/.*@")
_PLACEHOLDER = "dist-ckpt-placeholder"


@dataclass(frozen=True, repr=False)
class Url:
    """`wrappers` + `scheme` + "://" + `authority` + `path` + `inner`. Only `shown` text may reach the user."""

    wrappers: str  # "simplecache::"
    scheme: str
    authority: str
    path: str  # literal, so `?`, `#` and `%` belong to the name
    inner: str  # "::s3://bucket/runs.zip"
    sas_token: str

    @staticmethod
    def parse(text: str) -> Url | None:
        match = _URL.fullmatch(text)
        if match is None:
            return None
        wrappers, scheme, rest, inner = match.groups("")
        token = _SAS_TOKEN.search(rest) if scheme.lower() in AZURE_SCHEMES else None
        authority, slash, path = rest[: token.start() if token else None].partition("/")
        return Url(wrappers, scheme, authority, slash + path, inner, token[1] if token else "")

    @property
    def protocol(self) -> str:
        return self.scheme.lower()

    @property
    def prefix(self) -> str:
        return shown(f"{self.wrappers}{self.scheme}://{self.authority}")

    @property
    def root(self) -> str:
        return self.path.rstrip("/") or "/"

    @property
    def for_driver(self) -> str:
        """Drivers read `?` and `#` as syntax, so they see a placeholder, and `base_of` takes it out again."""
        return self.with_path(f"/{_PLACEHOLDER}")

    def with_path(self, path: str) -> str:
        return f"{self.wrappers.lower()}{self.protocol}://{self.authority}{path}{self.inner}"

    def base_of(self, resolved: str) -> str:
        """What comes before the literal path, from the driver's path for `for_driver`."""
        if not resolved.endswith(_PLACEHOLDER):
            raise UsageError(f"The driver for {self.protocol}:// does not take a path, so it cannot hold a run.")
        return resolved.removesuffix(_PLACEHOLDER)

    def check_password(self) -> None:
        if _PASSWORD_WITH_SLASH.search(self.with_path(self.path)):
            raise UsageError("A password in a URL cannot have a slash. Give it as the storage option `password`.")

    def without_secrets(self, message: str) -> str:
        for secret in filter(None, (self.sas_token, *_PASSWORD.findall(self.with_path("")))):
            message = message.replace(secret, "<redacted>")
        return shown(message)


def shown(text: str) -> str:
    """Without the passwords and SAS tokens of the URLs in it."""
    return _SAS_TOKEN.sub("", _PASSWORD.sub(lambda match: match[0].removesuffix(f":{match[1]}@") + "@", text))
