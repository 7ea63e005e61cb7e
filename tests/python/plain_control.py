"""The plain Python that PyTorch says `cond` and `while_loop` stand for. Its own start Dynamo."""

import copy
from unittest import mock

import torch

from checks import assert_same


def plain_cond(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def plain_loop(cond_fn, body_fn, carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return tuple(carried)


def eager(function, *args):
    with mock.patch.multiple(torch, cond=plain_cond, while_loop=plain_loop):
        return function(*args)


def check(fast, function, *calls):
    for call in calls:
        args = call if isinstance(call, tuple) else (call,)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(fast(*ours), eager(function, *theirs))
        assert_same(ours, theirs)
