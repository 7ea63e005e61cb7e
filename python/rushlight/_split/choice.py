"""Which of a trace's calls the user has asked to leave to PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from rushlight._capture.exclusion import Exclusion, ExclusionError
from rushlight._capture.hosts import Count, Operand
from rushlight._capture.operators import COMPOSITE, look_up
from rushlight._capture.trees import map_leaves
from rushlight._errors import warn
from rushlight._split.sites import ModuleRecord, Site, Sites, Unseen, class_name

# Whole layers, whose kernels call other operators as a composite does.
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")


class Choice:
    """The entries of `exclude`, matched with what the trace recorded."""

    def __init__(self, entries: Iterable[object], sites: Sites) -> None:
        self._sites = sites
        self._modules: set[int] = set()
        others = []
        for entry in entries:
            found = self._find_modules(entry)
            if found is None:
                others.append(entry)
            else:
                self._add_modules(entry, found)
        self._exclusion = Exclusion(others, None)
        self._hidden: dict[str, str] = {}

    @property
    def has_operators(self) -> bool:
        return bool(self._exclusion.operators)

    def _find_modules(self, entry: object) -> list[ModuleRecord] | None:
        records = self._sites.modules
        if isinstance(entry, type) and issubclass(entry, Module):
            return [record for record in records if class_name(entry) in record.classes]
        if isinstance(entry, Module):
            found = [r for r in records if r.reference and r.reference() is entry]
            problem = f"this {type(entry).__name__} is no part of the trace; give its name"
        elif isinstance(entry, str) and "::" not in entry:
            found = [record for record in records if entry in record.names]
            problem = f"there is no operator or submodule {entry!r}"
        else:
            return None
        if not found:
            raise ExclusionError(f"exclude: {problem}")
        return found

    def _add_modules(self, entry: object, found: list[ModuleRecord]) -> None:
        """One that never runs itself, as a ModuleList does not, stands for those that it holds."""
        holders = tuple(f"{n}." if n else "" for r in found if not r.has_run for n in r.names)
        chosen = set(map(id, found))
        numbers = {
            number
            for number, record in enumerate(self._sites.modules)
            if record.has_run
            and (id(record) in chosen or any(name.startswith(holders) for name in record.names))
        }
        if found and not numbers:
            what = entry.__name__ if isinstance(entry, type) else found[0].label
            warn(f"exclude: {what} ran no operator in the trace, so none is left to PyTorch for it")
        self._modules |= numbers

    def by_module(self, site: Site | Unseen) -> str:
        """Why a module leaves the call to PyTorch, or nothing."""
        for number in site.modules:
            if number in self._modules:
                return f"in the excluded module {self._sites.modules[number].label}"
        return ""

    def by_operator(self, site: Site) -> str:
        if not self.has_operators:
            return ""
        if self._exclusion.has_operator(site.operator):
            return "excluded"
        is_made_of_others = look_up(site.operator).is_composite or site.name in _FUSED
        if site.parts or site.host is not None or not is_made_of_others:
            return ""
        part = self._hidden_part(site)
        return f"calls the excluded {part}" if part else ""

    def _hidden_part(self, site: Site) -> str:
        """A row takes linear whole, so only running it shows that PyTorch would call addmm."""
        key = repr((site.name, site.overload, site.arguments, site.example))
        if key not in self._hidden:
            self._hidden[key] = _Probe(self._exclusion).run(site)
        return self._hidden[key]


class _Probe(TorchDispatchMode):
    def __init__(self, exclusion: Exclusion) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._exclusion = exclusion
        self._found = ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def run(self, site: Site) -> str:
        """Call the operator on zeros. If it rejects those, the calls until then must do."""

        def example(leaf: object) -> object:
            if isinstance(leaf, Operand):
                return torch.zeros(site.example[leaf.index], dtype=leaf.packing.dtype, device="cpu")
            return site.example[leaf.index] if isinstance(leaf, Count) else leaf

        with torch.inference_mode(), torch.random.fork_rng([]), torch._C._DisableAutocast():
            args, kwargs = map_leaves(example, site.arguments)
            with contextlib.suppress(RuntimeError, LookupError, ValueError), self:
                site.operator(*args, **kwargs)
        return self._found

    def __torch_dispatch__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._exclusion.has_operator(func):
            self._found = func._schema.name
            raise LookupError
        is_fused = func._schema.name in _FUSED
        if not (is_fused or look_up(func).is_composite):
            return func(*args, **(kwargs or {}))
        with self:
            return func._op_dk(
                torch._C.DispatchKey.CPU if is_fused else COMPOSITE, *args, **(kwargs or {})
            )
