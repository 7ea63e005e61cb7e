"""A write to a small part of an input is made where it lies, and taken back if the run fails."""

import pytest
import torch

import rushlight
from checks import as_in_eager, assert_same, check_call, check_native, count, error_of


def at_index(cache, place, row):
    cache.index_copy_(1, place, row + cache[:, :1])
    return cache.sum(1)


def in_slices(cache, place, row):
    cache[:, 2:3] += row
    cache[:, 5:9:3] *= 2
    return cache[:, place] * 1


def by_element(cache, place, row):
    cache.scatter_(2, (row.abs() * 9).long() % 4, row)
    return cache.amax(1)[:, place % 4]


def from_itself(cache, place, row):
    cache[:, 1:3] = cache[:, 0:2].clone()
    return row[:, :, place % 4]


def keeping_the_old(cache, place, row):
    old = cache.clone()
    cache.index_copy_(1, place, row)
    return old, cache.clone()


WRITES = [at_index, in_slices, by_element, from_itself, keeping_the_old]


def arguments(place=3):
    return torch.randn(2, 16, 4), torch.tensor([place]), torch.randn(2, 1, 4)


@pytest.mark.parametrize("write", WRITES)
def test_a_patch_gives_eagers_values(write):
    cache, place, row = arguments()
    turned = cache.transpose(0, 1).contiguous().transpose(0, 1)
    check_native(write, arguments(), arguments(0), arguments(15), (turned, place, row))


@pytest.mark.parametrize("write", [at_index, in_slices, by_element])
def test_a_patch_allocates_no_copy_of_the_whole(write):
    fast, (cache, place, row) = rushlight.compile(write), arguments()
    fast(cache, place, row)
    version = cache._version
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(cache, place, row)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes
    assert cache._version > version


@pytest.mark.parametrize("write", [at_index, in_slices, by_element])
def test_a_guard_that_fails_after_a_patch_leaves_it_to_be_made_once(write):
    def branching(cache, place, row):
        y = write(cache, place, row)
        return y if cache.sum() > 0 else -y

    fast = rushlight.compile(branching, fullgraph=True)
    for shift in (5, -5, 5, -5):
        cache, place, row = arguments()
        check_call(fast, branching, cache + shift, place, row)
    assert count("compiles") == 2


@as_in_eager(fullgraph=False)
def test_a_bad_index_after_a_patch_leaves_what_eager_does(compiler):
    fast, (cache, place, row) = compiler(in_slices), arguments()
    yield fast(cache, place, row)
    yield error_of(fast, cache, place + 100, row), cache


def test_patches_of_an_inner_value_spare_the_versions_that_are_still_read():
    def fill(x):
        table, kept = x.new_ones(16, 5) * x.sum(), []
        for row in range(16):
            table[row] = table[row - 1] + x
            table.index_copy_(0, torch.tensor([15 - row]), x[None] * row)
            kept += [table.clone()] if row % 5 == 0 else []
        return table, kept[1], kept[0] - kept[2], kept[3][2:4]

    check_native(fill, torch.randn(5), torch.randn(5))


def test_an_input_that_overlaps_the_patched_one_is_read_in_order():
    def write(cache, other):
        before = other * 1
        cache[:1] = 7
        return before + other

    fast = rushlight.compile(write, fullgraph=True)
    for is_shared in (False, True, False):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        found = [
            function(cache, cache[:2] if is_shared else torch.ones(2))
            for function, cache in ((fast, ours), (write, theirs))
        ]
        assert_same((found[0], ours), (found[1], theirs))
