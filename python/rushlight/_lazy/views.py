"""Views of lazy tensors. PyTorch finds their strides, on stand-ins that are never read."""

from __future__ import annotations

import functools
from typing import Any

import torch

from rushlight._capture.operators import look_up
from rushlight._capture.trees import map_leaves
from rushlight._lazy.storages import Place, blank
from rushlight._lazy.tensor import LazyTensor

# Their results depend on where in its storage the operand lies, and on the storage's size.
_ABSOLUTE = ("aten::as_strided", "aten::as_strided_")
# These may change the storage itself.
_RESIZING = ("aten::resize_", "aten::resize_as_", "aten::set_")


@functools.cache
def is_view(func: Any) -> bool:
    """Whether the operator only gives its first operand new strides, in place or not."""
    row, name = look_up(func).row, func._schema.name
    if name in _RESIZING or "sparse" in name or "nested" in name:
        return False
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or (row and row.is_view))


def _stand_in(base: LazyTensor) -> torch.Tensor:
    return Place.of(base).on(blank(base._view.storage.describe()[1]))


def _differs_in_inference(base: LazyTensor) -> bool:
    """A view is an inference tensor only if its base is."""
    return torch.is_inference_mode_enabled() and not base.is_inference()


def relative_places(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Place | list[Place] | None:
    """Where the results lie from the base's offset on, if that is the same for any such base."""
    base = args[0]
    is_special = func._schema.name in _ABSOLUTE or func._schema.is_mutable
    if is_special or type(base) is not LazyTensor or _differs_in_inference(base):
        return None
    result = func(_stand_in(base), *args[1:], **kwargs)
    places = [Place.of(t) for t in (result if isinstance(result, list | tuple) else [result])]
    if not all(place.dtype == base.dtype and place.window() for place in places):
        return None
    places = [place._replace(offset=place.offset - Place.of(base).offset) for place in places]
    return places if isinstance(result, list | tuple) else places[0]


def take(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base: LazyTensor = args[0]
    storage, stand_in = base._view.storage, _stand_in(base)
    result = func(stand_in, *args[1:], **kwargs)
    if func._schema.is_mutable:
        base.move_to(storage, Place.of(stand_in))
        return base
    if not _differs_in_inference(base):
        return map_leaves(lambda view: LazyTensor.at(storage, Place.of(view)), result)
    with torch.inference_mode(False):
        return map_leaves(lambda view: LazyTensor.at(storage, Place.of(view)), result)
