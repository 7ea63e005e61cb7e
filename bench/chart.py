"""The inference ratios as an SVG chart, with a panel of bars for each rival."""

from collections.abc import Iterator
from html import escape
from math import log2
from statistics import geometric_mean

from bench import targets
from bench.results import Results

# Middle tones on no background, so that the chart reads on a light page and on a dark one.
INK, FASTER, SLOWER = "#777d85", "#2f81d6", "#e0641b"
LABELS, PANEL, ROW, BAR, HEADING, MARGIN = 190, 220, 24, 14, 78, 8  # in pixels
DOUBLING = 50  # the pixels of a bar for twice the speed, or for half
AXIS = 90  # where in its panel a ratio of 1 lies
REACH = 1.6  # the most doublings that a bar shows to the right; to the left, one


def svg(results: Results) -> str:
    titles = [*(race.title for race in results.races), "geometric mean"]
    width = LABELS + PANEL * len(targets.COMPILERS)
    height = HEADING + ROW * len(titles) + MARGIN
    heading = "Rushlight's speed over each rival's: frozen, fp32"
    note = f"{results.machine}, {results.threads} threads. Logarithmic; left of the line is a loss."
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f"<title>{escape(heading)}</title>",
        _text(MARGIN, 18, heading, 'font-weight="bold" font-size="15"'),
        _text(MARGIN, 38, note),
    ]
    for row, title in enumerate(titles):
        parts.append(_text(MARGIN, HEADING + row * ROW + BAR - 2, title))
    for number, (title, rivals) in enumerate(targets.COMPILERS.items()):
        ratios = [race.speedup("frozen", *rivals) for race in results.races]
        parts += _panel(LABELS + number * PANEL + AXIS, title, ratios)
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _panel(axis: int, title: str, ratios: list[float | None]) -> Iterator[str]:
    known = [ratio for ratio in ratios if ratio]
    rows = [*ratios, geometric_mean(known) if known else None]
    yield _text(axis, HEADING - 14, title, 'font-weight="bold" text-anchor="middle"')
    for row, ratio in enumerate(rows):
        top = HEADING + row * ROW
        yield _bar(axis, top, ratio) if ratio else _text(axis + 6, top + BAR - 2, "not measured")
    yield f'<path d="M{axis} {HEADING - 6}v{ROW * len(rows) + 2}" stroke="{INK}"/>'


def _bar(axis: int, top: int, ratio: float) -> str:
    """A bar that is cut short ends in a point."""
    side, colour, reach = (1, FASTER, REACH) if ratio >= 1 else (-1, SLOWER, 1)
    doublings = abs(log2(ratio))
    length = side * max(1, min(doublings, reach) * DOUBLING)
    point = side * 5 if doublings > reach else 0
    outline = f"M{axis} {top}h{length - point:.1f}l{point} {BAR / 2}l{-point} {BAR / 2}H{axis}z"
    style = f'fill="{colour}" font-weight="bold" text-anchor="{"start" if side > 0 else "end"}"'
    label = _text(axis + length + side * 5, top + BAR - 2, f"{ratio:.2f}", style)
    return f'<path d="{outline}" fill="{colour}"/>{label}'
