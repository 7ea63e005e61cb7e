"""The table of the operators that a split runs natively, and of those that it does not."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterable

import torch

_HEADINGS = ("operator", "dtypes", "calls", "reason")
_Row = tuple[str, ...]


class Preview(str):
    """Text for a terminal, which a notebook shows as a table."""

    _sections: list[tuple[str, list[_Row]]]

    @staticmethod
    def of(calls: Iterable[tuple[str, tuple[torch.dtype, ...], str]]) -> Preview:
        counts = Counter((name, _spell(dtypes), reason) for name, dtypes, reason in calls)
        rows: list[_Row] = [
            (name, dtypes, str(n), why) for (name, dtypes, why), n in sorted(counts.items())
        ]
        native, left = [row[:3] for row in rows if not row[3]], [row for row in rows if row[3]]
        sections: list[tuple[str, list[_Row]]] = [
            (_title("Supported", "run natively", native), native),
            (_title("Unsupported", "left to PyTorch", left), left),
        ]
        preview = Preview("\n\n".join(_as_text(title, rows) for title, rows in sections))
        preview._sections = sections
        return preview

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(_as_html(title, rows) for title, rows in self._sections)


def _spell(dtypes: tuple[torch.dtype, ...]) -> str:
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _title(kind: str, fate: str, rows: list[_Row]) -> str:
    count = sum(int(row[2]) for row in rows)
    return (
        f"{kind}: {count} {'call' if count == 1 else 'calls'}, {fate}" if rows else f"{kind}: none"
    )


def _as_text(title: str, rows: list[_Row]) -> str:
    table = [_HEADINGS[: len(rows[0])], *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(map(str.format, ("{:{}}", "{:{}}", "{:>{}}", "{:{}}"), row, widths)).rstrip()
        for row in table
    ]
    return "\n  ".join([title, *lines])


def _as_html(title: str, rows: list[_Row]) -> str:
    def line(tag: str, cells: _Row) -> str:
        inner = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
        return f"<tr>{''.join(inner)}</tr>"

    lines = [line("th", _HEADINGS[: len(rows[0])]), *(line("td", r) for r in rows)] if rows else []
    return f"<p><b>{title}</b></p><table>{''.join(lines)}</table>"
