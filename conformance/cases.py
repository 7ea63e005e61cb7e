"""The calls to check, made from the entries of the installed PyTorch's `op_db`."""

from __future__ import annotations

import contextlib
import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import noncontiguous_like

from conformance.trees import leaves, map_leaves, tensors_in

DTYPES = {name: getattr(torch, name) for name in ("float32", "int64", "bool", "bfloat16")}

MODES = ("forward", "backward", "in-place", "in-place-backward", "errors")
FURTHER_MODES = ("second-order", "strided", "reference")  # run only when asked for
_ORDERS = {"backward": 1, "in-place-backward": 1, "second-order": 2}

# Samples tried where an entry lacks the dtype or the gradient. Eager rejects most of them.
_UNSUPPORTED_SAMPLES = 3

ENTRIES: dict[str, Any] = {
    entry.full_name: entry for entry in database.op_db if entry.supported_dtypes("cpu")
}

# The entries of random operators seed the generator inside the call, which would leave the whole
# call to PyTorch. Here it is seeded before each call.
vars(database)["wrapper_set_seed"] = lambda function, *args, **kwargs: function(*args, **kwargs)


class Job(NamedTuple):
    entry: str
    dtype: str
    mode: str


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Case:
    job: Job
    index: int
    function: Callable[..., Any]
    calls: tuple[Call, Call]  # which differ only in their tensors' values
    order: int  # of the gradients to compare
    before_gradient: Callable[[Any], Any]  # picks what is differentiable from a result

    def describe(self) -> str:
        def brief(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"

        args, kwargs = map_leaves(brief, tuple(self.calls[0]))
        named = (f"{name}={value!r}" for name, value in kwargs.items())
        return ", ".join([*map(repr, args), *named]).replace("'", "")


def exists(job: Job) -> bool:
    entry, dtype = ENTRIES[job.entry], DTYPES[job.dtype]
    if job.mode == "errors":
        return dtype == torch.float32 and entry.error_inputs_func is not None
    if job.mode.startswith("in-place") and entry.inplace_variant is None:
        return False
    if job.mode == "reference" and entry.reference_inputs_func is None:
        return False
    if job.mode == "second-order" and not entry.supports_gradgrad:
        return False
    if job.mode in _ORDERS:
        return bool(dtype.is_floating_point and entry.supports_dtype(dtype, "cpu"))
    return job.mode == "forward" or is_supported(job)


def is_supported(job: Job) -> bool:
    entry = ENTRIES[job.entry]
    dtypes = entry.supported_backward_dtypes if job.mode in _ORDERS else entry.supported_dtypes
    return DTYPES[job.dtype] in dtypes("cpu")


def cases_of(job: Job, seed: int, limit: int | None) -> Iterator[Case]:
    """Each sample, or `limit` of them chosen by the seed."""
    seed = zlib.crc32(repr((*job, seed)).encode())
    first, second = _samples(job, seed), _samples(job, seed ^ 1)
    chosen = list(range(len(first)))
    if limit is not None and limit < len(first) and job.mode != "errors":
        chosen = sorted(random.Random(seed).sample(chosen, limit))
    function, order = _function(job), _ORDERS.get(job.mode, 0)
    for index in chosen:
        call = _call(job, first[index])
        other = _call(job, second[index]) if index < len(second) else call
        calls = call, other if _form(other) == _form(call) else call
        yield Case(job, index, function, calls, order, first[index].output_process_fn_grad)


def _samples(job: Job, seed: int) -> list[Any]:
    entry, dtype = ENTRIES[job.entry], DTYPES[job.dtype]
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if job.mode == "errors":
        return [error.sample_input for error in entry.error_inputs_func(entry, "cpu")]
    make = entry.reference_inputs_func if job.mode == "reference" else entry.sample_inputs_func
    arguments = entry, "cpu", dtype, job.mode in _ORDERS
    if is_supported(job):
        return list(make(*arguments))
    with contextlib.suppress(Exception):  # there may be no way to make the samples
        return list(itertools.islice(make(*arguments), _UNSUPPORTED_SAMPLES))
    return []


def _function(job: Job) -> Any:
    entry = ENTRIES[job.entry]
    in_place = entry.inplace_variant
    if job.mode == "in-place-backward":
        return lambda x, *args, **kwargs: in_place(x.clone(), *args, **kwargs)
    return in_place if job.mode == "in-place" else entry.op


def _call(job: Job, sample: Any) -> Call:
    def spread(leaf: Any) -> Any:
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        return noncontiguous_like(leaf) if is_dense else leaf

    call = (sample.input, *sample.args), sample.kwargs
    return Call(*(map_leaves(spread, call) if job.mode == "strided" else call))


def _form(call: Call) -> list[Any]:
    return [
        (leaf.dtype, leaf.shape, leaf.requires_grad)
        if isinstance(leaf, torch.Tensor)
        else repr(leaf)
        for leaf in leaves(tuple(call))
    ]


def takes_dense_float32(call: Call) -> bool:
    tensors = tensors_in(tuple(call))
    return any(t.dtype == torch.float32 for t in tensors) and all(
        t.layout == torch.strided and not t.is_complex() for t in tensors
    )
