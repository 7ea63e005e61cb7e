"""The table of the operators that a split runs natively, and of those that it does not."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterable

from rushlight._split.plan import Call

_HEADINGS = ("operator", "dtypes", "calls", "reason")
_Row = tuple[str, ...]


class Preview(str):
    """Text for a terminal, which a notebook shows as a table."""

    _sections: list[tuple[str, list[_Row]]]

    @staticmethod
    def of(calls: Iterable[Call]) -> Preview:
        counts = Counter((call.site.name, _dtypes(call), call.reason) for call in calls)
        rows = [(name, dtypes, str(n), why) for (name, dtypes, why), n in sorted(counts.items())]
        sections = [
            (
                _title("Supported", "run natively", native := [r[:3] for r in rows if not r[3]]),
                native,
            ),
            (_title("Unsupported", "left to PyTorch", left := [r for r in rows if r[3]]), left),
        ]
        preview = Preview("\n\n".join(_as_text(title, rows) for title, rows in sections))
        preview._sections = list(sections)
        return preview

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(_as_html(title, rows) for title, rows in self._sections)


def _dtypes(call: Call) -> str:
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in call.site.dtypes)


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
