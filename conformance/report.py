"""Writes docs/operators.md from the tallies of a whole run."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable

import torch

from conformance.cases import DTYPES, MODES
from conformance.checking import Tally
from conformance.comparison import ERROR_MULTIPLE, NEIGHBOURS
from conformance.exemptions import EXEMPTIONS

_SET_ASIDE = ("fft", "linalg", "sparse", "special")
_WAYS = {"compile": "`compile`", "lazy": "lazy tensors"}

_PAGE = """\
# Operators

`make conformance` writes this page, by running the entries of PyTorch {version}'s OpInfo database
through `compile` and lazy tensors. [testing.md](testing.md#conformance) says how to run a part.

## How much is native

An entry is *native* if none of its float32 samples left an operator or a call to PyTorch. The
shares are of the entries that take dense real float32 tensors, outside these families:
{set_aside}.
What is not native runs in PyTorch, and is counted by `rushlight.counters()`.

{shares}

## What was compared

Each check is two calls of one sample, on different values. It compares results, dtypes, shapes,
writes to arguments, which results alias them, gradients, and the class of any exception.

{checks}

Integers must be equal. A float must be within the default tolerance of `torch.testing.assert_close`
of eager's. Failing that, it may be no further from the float64 result than that tolerance plus
{multiple} times eager's own largest error in that tensor, on these inputs or on {neighbours} others
a few roundings away. NaN and infinity must be where eager has them, but NaN may also be where the
float64 result has it, as when eager rounds a negative number's exponent to an integer. These are
all the exceptions:

{exemptions}

## Entries

Names are the database's, with `F` for `torch.nn.functional`.

### Partly native

The share of each entry's float32 samples that are native. A dash marks one that does not apply.

{partly}

### Native

Forward and, where there is a gradient, backward, both ways:

{native}

### Left to PyTorch

{left}
"""


class _Entry:
    """One entry's float32 tallies."""

    def __init__(self, name: str, tallies: list[Tally]) -> None:
        self.name = name.replace("nn.functional.", "F.")
        self.tallies = {(tally.way, tally.mode): tally for tally in tallies if tally.valid}
        self.is_counted = name.partition(".")[0] not in _SET_ASIDE and any(
            tally.dense_float32 for tally in tallies if tally.mode == "forward"
        )

    def columns(self) -> list[Tally | None]:
        return [self.tallies.get((way, mode)) for way in _WAYS for mode in MODES[:2]]

    def is_native(self, ways: Iterable[str], modes: Iterable[str]) -> bool:
        found = (self.tallies.get((way, mode)) for way in ways for mode in modes)
        return all(tally.native == tally.valid for tally in found if tally)


def page(tallies: list[Tally]) -> str:
    by_entry = defaultdict(list)
    for tally in tallies:
        if tally.dtype == "float32":
            by_entry[tally.entry].append(tally)
    entries = [_Entry(*item) for item in by_entry.items()]
    entries = sorted((e for e in entries if any(e.columns())), key=lambda e: e.name.lower())
    native = [e for e in entries if e.is_native(_WAYS, MODES[:2])]
    left = [e for e in entries if not any(tally and tally.native for tally in e.columns())]
    return _PAGE.format(
        version=torch.__version__.partition("+")[0],
        set_aside=", ".join(f"`{family}`" for family in _SET_ASIDE),
        multiple=ERROR_MULTIPLE,
        neighbours=NEIGHBOURS,
        shares=_shares([entry for entry in entries if entry.is_counted]),
        checks=_checks(tallies),
        exemptions=_exemptions(),
        partly=_partly([entry for entry in entries if entry not in native + left]),
        native=_names(native),
        left=_names(left),
    )


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _shares(entries: list[_Entry]) -> str:
    def share(ways: list[str], modes: tuple[str, ...]) -> str:
        count = sum(entry.is_native(ways, modes) for entry in entries)
        return f"{count} of {len(entries)} ({count / max(len(entries), 1):.1%})"

    rows = [*((title, [way]) for way, title in _WAYS.items()), ("both", [*_WAYS])]
    return _table(
        ["through", "forward", "and backward", "and in place"],
        ([title, *(share(ways, MODES[:end]) for end in (1, 2, 4))] for title, ways in rows),
    )


def _checks(tallies: list[Tally]) -> str:
    def row(mode: str) -> list[str]:
        chosen = [tally for tally in tallies if tally.mode == mode]
        counts = [sum(t.samples for t in chosen if t.dtype == dtype) for dtype in DTYPES]
        failed = sum(len(tally.failures) for tally in chosen)
        return [mode, *(f"{count:,}" if count else "-" for count in counts), f"{failed:,}"]

    return _table(["checks", *DTYPES, "failed"], map(row, MODES))


def _exemptions() -> str:
    def row(name: str, entries: str, reason: str, instead: str) -> list[str]:
        names = ", ".join(f"`{entry}`" for entry in entries.replace("nn.functional.", "F.").split())
        return [name, names, reason, instead]

    return _table(
        ["exception", "entries", "reason", "what is compared"],
        (row(each.name, each.entries, each.reason, each.instead) for each in EXEMPTIONS),
    )


def _partly(entries: list[_Entry]) -> str:
    def cell(tally: Tally | None) -> str:
        if tally is None:
            return "-"
        return "all" if tally.native == tally.valid else f"{tally.native}/{tally.valid}"

    def row(entry: _Entry) -> list[str]:
        left = {name for tally in entry.columns() if tally for name in tally.left}
        names = (name.removeprefix("aten::").replace("eager_calls", "the call") for name in left)
        shown = ", ".join(name if " " in name else f"`{name}`" for name in sorted(names))
        return [f"`{entry.name}`", *map(cell, entry.columns()), shown]

    header = ["entry", "`compile`", "its backward", "lazy", "its backward", "left to PyTorch"]
    return _table(header, map(row, entries))


def _names(entries: list[_Entry]) -> str:
    names = " ".join(entry.name for entry in entries)
    return f"```text\n{textwrap.fill(names, 100, break_on_hyphens=False)}\n```"
