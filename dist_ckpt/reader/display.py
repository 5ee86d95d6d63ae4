"""Short text and HTML for `repr` and for notebooks. Users' text is cut short, and never read as markup."""

from __future__ import annotations

import datetime
import html
import itertools
from collections.abc import Mapping, Sequence

from dist_ckpt.format.manifest import Summary

MAX_ROWS = 10
_MAX_NAME, _MAX_TEXT = 40, 300


def shown(value: object, limit: int = _MAX_TEXT) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def pairs_text(pairs: Mapping[str, object], limit: int = 6) -> str:
    first = itertools.islice(pairs.items(), limit)
    text = ", ".join(f"{shown(name, _MAX_NAME)}={shown(value, _MAX_NAME)}" for name, value in first)
    return f"{text} and {len(pairs) - limit} more" if len(pairs) > limit else text


def facts(summary: Summary) -> dict[str, str]:
    unit, size = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if summary.bytes >= s), ("kB", 1e3))
    return {
        "step": str(summary.step),
        "saved": f"{datetime.datetime.fromtimestamp(summary.created, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
        "world size": str(summary.world_size),
        "size": f"{summary.bytes / size:.1f} {unit}",
        "metrics": pairs_text(summary.metrics),
    }


def html_table(title: str, rows: Sequence[Sequence[str]], header: Sequence[str] = (), note: str = "") -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "".join(("<tr>", *(f'<{tag} style="text-align: left">{_escape(c)}</{tag}>' for c in cells), "</tr>"))

    table = "".join((row(header, "th") if header else "", *(row(cells, "td") for cells in rows)))
    return f"<div><b>{_escape(title)}</b><table>{table}</table>{_escape(note)}</div>"


def _escape(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")  # a notebook typesets what lies between two of them
