"""Keeping credentials out of what is recorded."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

REDACTED = "<redacted>"

_PLAINLY_SECRET = {"secret", "secrets", "password", "passwords", "passwd", "passphrase", "credential", "credentials"}
_SECRET_WORDS = _PLAINLY_SECRET | {"pass", "pwd", "apikey", "auth", "authorization", "webhook", "dsn", "bearer"}
_QUALIFIERS = {"api", "access", "secret", "private", "auth", "session", "hf", "hub", "account"}
# "token" and "key" name ordinary things too: --eos-token, --text-key, --key-dim.
_ORDINARY_TOKENS = {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "per", "special", "max"}
_ORDINARY_KEYS = {"text", "label", "input", "output", "target", "sort", "metric", "data", "image", "json", "column"}
_SECRET_TEXT = re.compile(
    r"(?<!abfs)(?<!abfss)://[^/\s@]+@|://[^/\s@:]*:[^\s@]+@"  # a URL with a user or a password; Azure's has a container
    r"|(?i:\bbearer\s+[\w.~+/-]{8,})"
    r"|(?i:(^|[?&;,({\"'\s])[\w-]*(signature|sig|token|secret|password|key)[\"']?\s*(=|[\"']\s*:))"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\b(hf_|gh[pousr]_|github_pat_|xox[abp]-|sk-|AIza)[\w-]{20,}|PRIVATE KEY-----"
)


def is_secret_name(name: str) -> bool:
    """`name` may be a dotted path."""
    if is_plainly_secret(name):
        return True
    words = _words(name.rpartition(".")[2])
    if words[-2:] in (["key", "id"], ["webhook", "url"]):
        words.pop()
    last = words[-1] if words else ""
    if last in ("token", "key", "tokens", "keys") and _QUALIFIERS.intersection(words[-2:]):
        return True
    if last in ("token", "key"):
        return not (_ORDINARY_TOKENS if last == "token" else _ORDINARY_KEYS).intersection(words)
    return last in _SECRET_WORDS or last.endswith(("token", "secret", "password", "accesskey", "secretkey"))


def is_plainly_secret(name: str) -> bool:
    """Whether all that lies under this dotted path is secret, even a number. `n_pass` and `top_key` are not."""
    return any(_PLAINLY_SECRET.intersection(_words(part)[-1:]) for part in name.split("."))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_secret_text(text: str) -> bool:
    """Whether the text looks like a credential, or holds the value of an environment variable named like one."""
    return bool(_SECRET_TEXT.search(text)) or any(
        len(value) >= 8 and not value.startswith("/") and value in text and is_secret_name(name)
        for name, value in os.environ.items()
    )


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Handles `--name value`, `--name=value` and `name=value`."""
    kept = []
    follows_secret_flag = False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        is_setting = bool(equals) and re.fullmatch(r"[\w.+-]+", name) is not None
        if follows_secret_flag and not argument.startswith("--"):
            kept.append(REDACTED)
        elif is_setting and (is_secret_name(name) or is_secret_text(f" {value}")):
            kept.append(f"{name}={REDACTED}")
        else:
            kept.append(REDACTED if not is_setting and is_secret_text(argument) else argument)
        follows_secret_flag = argument.startswith("-") and not equals and is_secret_name(argument)
    return kept
