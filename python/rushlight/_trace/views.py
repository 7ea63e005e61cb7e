"""Views among a trace's results, as steps that Python can take again on real tensors."""

from __future__ import annotations

import operator
from typing import Any

from rushlight._capture import traced
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, Shape, hint, known_equal, larger, smaller


def steps_between(base: Traced, view: Traced) -> list[list[Any]] | None:
    """How to take the view from the base whatever the sizes are, if that can be said."""
    shared = len(base.steps)
    if shared > len(view.steps) or any(map(operator.is_not, base.steps, view.steps)):
        return None
    steps: list[list[Any]] = []
    value = base.value
    for step in view.steps[shared:]:
        before, value = value.shape, step.read(value)
        found: list[Any]
        if isinstance(step, traced.Permute):
            found = ["permute", list(step.axes)]
        elif isinstance(step, traced.Slice):
            found = ["slice", step.axis, *_bounds(step, before[step.axis]), step.step]
        elif isinstance(step, traced.Reshape | traced.Expand):
            sizes = [_relative(size, before) for size in step.shape]
            if isinstance(step, traced.Reshape) and sizes.count(...) == 1:
                sizes[sizes.index(...)] = -1
            found = ["reshape" if isinstance(step, traced.Reshape) else "expand", sizes]
        else:
            found = [...] if isinstance(step, traced.Pick) else ["detach"]
        if ... in found or any(... in part for part in found if isinstance(part, list)):
            return None
        steps.append(found)
    return steps


def _relative(size: Int, shape: Shape) -> Any:
    if isinstance(size, int):
        return size
    return next(([axis] for axis, other in enumerate(shape) if known_equal(size, other)), ...)


def _bounds(step: traced.Slice, size: Int) -> list[Any]:
    def position(place: Int, at_end: Any) -> Any:
        """Python clamps a position to the axis, from either end."""
        ahead, back = hint(place), hint(size) - hint(place)
        if known_equal(place, ahead) or known_equal(place, smaller(ahead, size)):
            return ahead
        if known_equal(place, size - back) or known_equal(place, larger(size - back, 0)):
            return -back if back > 0 else at_end
        return ...

    stop = step.start + step.length * step.step
    return [position(step.start, ...), position(stop, None)]
