"""`split`, and the module that it gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rushlight._capture.containers import HOOK_TABLES
from rushlight._engine.blueprint import Blueprint
from rushlight._engine.dot import Dot
from rushlight._engine.engine import warn_of_hooks
from rushlight._engine.executable import Executable
from rushlight._engine.module import NativeModule
from rushlight._engine.runner import Runner
from rushlight._errors import ArgumentError
from rushlight._split.parts import Link, PartMaker
from rushlight._split.plan import Plan
from rushlight._split.preview import Preview
from rushlight._split.retracing import retrace
from rushlight._split.runner import SplitRunner, Wiring
from rushlight._trace.objects import unique

if TYPE_CHECKING:
    from rushlight._split.sites import Sites


def split(traced: object, /, *, min_block_size: int = 1, exclude: Iterable[object] = ()) -> Split:
    """Divide a trace into the fewest native parts, with parts that PyTorch runs between them.

    The result has the trace's signature and reads the same live weights. Its children are the
    parts, which take hooks and may be replaced.

    Args:
        traced: A result of `trace`.
        min_block_size: A native part with fewer operators than this is left to PyTorch. Views do
            not count.
        exclude: What to leave to PyTorch: operators (`torch.ops.aten.sin` or `"aten::sin"`), module
            classes, and names of submodules.

    """
    sites: Sites | None = getattr(traced, "_sites", None)
    if not isinstance(traced, NativeModule) or sites is None:
        advice = (
            "split the trace that it came from"
            if isinstance(traced, NativeModule)
            else "call rushlight.split(rushlight.trace(model, example_inputs))"
        )
        raise ArgumentError(f"split takes a trace, not a {type(traced).__name__}; {advice}")
    if not isinstance(min_block_size, int) or min_block_size < 1:
        raise ArgumentError(f"min_block_size must be an int from 1 up, not {min_block_size!r}")
    is_single = isinstance(exclude, str | torch.nn.Module) or not isinstance(exclude, Iterable)
    blueprint, weights = traced._contents()
    plan = Plan(blueprint, sites, [exclude] if is_single else exclude, min_block_size)
    warn_of_hooks(traced, "the split")
    return Split(blueprint, weights, plan)


class Split(NativeModule):
    """A trace as a chain of parts, which are its children."""

    _runner: SplitRunner
    _wiring: Wiring

    def __init__(self, blueprint: Blueprint, weights: Mapping[str, Tensor], plan: Plan) -> None:
        maker = PartMaker(blueprint, weights, plan)
        made = [maker.make(index, piece) for index, piece in enumerate(plan.pieces)]
        in_parts = {name for part, _ in made for name in part._runner.executable.weight_names}
        taken = {*dir(Split), *(link.name for _, link in made)}
        own = {n: unique(n.replace(".", "_"), taken) for n in weights if n not in in_parts}
        links = _with_lifetimes([link for _, link in made], plan.slots.values())
        vars(self)["_wiring"] = Wiring(links, plan.slots, own)
        super().__init__(plan.whole(), {own[name]: weights[name] for name in own})

        for part, link in made:
            part.train(self.training)
            self.add_module(link.name, part)
        # To tell later whether a part is still the one that was made here.
        self._originals = {link.name: part._runner.executable for part, link in made}
        self._preview = Preview.of(plan.rows())
        self._picture = plan.graph.to_dot(
            tuple(blueprint.outputs[place].name for place in plan.outputs),
            plan.homes,
            tuple(
                (link.name, piece.on_host) for link, piece in zip(links, plan.pieces, strict=True)
            ),
        )

    def _make_runner(self, executable: Executable) -> Runner:
        return SplitRunner(executable, self, self._wiring)

    def support_preview(self) -> str:
        """Return a table of the operators that run natively and of those that do not and why.

        It can be printed, and a notebook shows it inline.
        """
        return self._preview

    def to_dot(self) -> str:
        """Return a picture in Graphviz's language, coloured by part. A notebook shows it inline."""
        return Dot(self._picture)

    def __repr__(self) -> str:
        parts = "".join(f"\n  ({name}): {part!r}" for name, part in self.named_children())
        return f"{super().__repr__()}{parts}"

    def _contents(self) -> tuple[Blueprint, dict[str, Tensor]]:
        """Parts that were replaced or hooked are traced as they are now."""
        blueprint, wiring = self._runner.executable.blueprint, self._wiring
        weights = dict(zip(wiring.own_names, self._runner.own_weights(), strict=True))
        is_as_made = True
        for name, executable in self._originals.items():
            part = self._modules.get(name)
            if not isinstance(part, NativeModule) or part._runner.executable is not executable:
                is_as_made = False
                continue
            is_as_made &= part.forward is part._runner and not any(map(vars(part).get, HOOK_TABLES))
            for key, weight in part._contents()[1].items():
                is_as_made &= weights.setdefault(key, weight) is weight
        return (blueprint, weights) if is_as_made else retrace(self._runner, weights)


def _with_lifetimes(links: list[Link], kept: Iterable[int]) -> tuple[Link, ...]:
    last_readers = {slot: index for index, link in enumerate(links) for slot in link.sources}
    spent: list[list[int]] = [[] for _ in links]
    for slot in last_readers.keys() - set(kept):
        spent[last_readers[slot]].append(slot)
    return tuple(link._replace(spent=tuple(s)) for link, s in zip(links, spent, strict=True))
