"""torchvision's non-maximum suppression. Nothing here imports torchvision."""

from __future__ import annotations

import torch

from rushlight._aten.indexing import scatter, true_positions
from rushlight._aten.table import Rows, require, same_dtype
from rushlight._capture.tape import Tape
from rushlight._ir.values import Value

rows = Rows()

DTYPES = (torch.float32, torch.float64)

# Up to so many boxes, torchvision moves the classes apart. It takes more class by class.
_SHIFTED_BOXES_MAX = 1000


def _best_first(boxes: Value, scores: Value) -> Value:
    same_dtype(boxes, scores)
    require(boxes.dtype in DTYPES and boxes.rank == 2 and scores.shape == boxes.shape[:1])
    return scores.emit("argsort", at=(scores.shape[0], True))


@rows("torchvision::nms", takes_tape=True)
def nms(tape: Tape, boxes: Value, scores: Value, threshold: float) -> Value:
    order = _best_first(boxes, scores)
    return order.take(true_positions(tape, boxes.take(order).emit("nms", reals=(threshold,))))


@rows("rushlight::batched_nms", takes_tape=True)
def batched_nms(tape: Tape, boxes: Value, scores: Value, classes: Value, threshold: float) -> Value:
    """Both of torchvision's ways in one graph, since they round differently."""
    order = _best_first(boxes, scores)
    require(classes.shape == scores.shape)
    count = scores.shape[0]
    is_shifted = tape.scalar(count, torch.int64) <= _SHIFTED_BOXES_MAX
    shifts = classes.cast(boxes.dtype).unsqueeze(1) * (boxes.reduce("amax", [0, 1]) + 1)
    boxes = is_shifted.where(boxes + shifts, boxes)
    groups = is_shifted.where(0, classes.cast(torch.int64)).take(order)
    by_group = groups.emit("argsort", at=(count, False))
    kept = boxes.take(order.take(by_group)).emit("nms", groups.take(by_group), reals=(threshold,))
    return order.take(true_positions(tape, scatter(kept, 0, by_group, kept)))
