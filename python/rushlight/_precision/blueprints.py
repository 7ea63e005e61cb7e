"""Giving a precision to a blueprint, whose weights are known by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rushlight import _native
from rushlight._engine.blueprint import Blueprint, Role
from rushlight._errors import ArgumentError
from rushlight._precision import choice
from rushlight._precision.choice import Precision, Use
from rushlight._split.sites import ModuleRecord, class_name


class Plan(NamedTuple):
    name: str
    # By name. Any other input is data, and any other named constant a parameter.
    uses: Mapping[str, Use]

    def apply(self, blueprint: Blueprint) -> tuple[Blueprint, int]:
        """Also counts the products and lookups that are narrowed."""
        inputs = bytes(self.uses.get(each.name, Use.DATA) for each in blueprint.inputs)
        constants = {name: int(use) for name, use in self.uses.items()}
        graph, changes = blueprint.graph.with_precision(self.name, inputs, constants)
        return dataclasses.replace(blueprint, graph=graph), changes


def plan_for(
    precision: Precision, traced: object, blueprint: Blueprint, weights: Mapping[str, Tensor]
) -> Plan:
    """`traced` is what `lower` takes, and has that blueprint and those weights."""
    held = {**_weights_held_by(traced), **weights}
    sites = getattr(traced, "_sites", None)
    if precision.classes and sites is None:
        raise ArgumentError(
            f"keep_fp32: only a result of trace knows the classes of its modules, and this is a "
            f"{type(traced).__name__}; give their names"
        )
    records: list[ModuleRecord] = sites.modules if sites else []
    modules = [name for record in records for name in record.names]
    constants = _native.weight_names(blueprint.graph)
    names = choice.matching(precision.globs, [*held, *constants, *modules])

    classes = set(map(class_name, precision.classes))
    chosen = [record for record in records if not classes.isdisjoint(record.classes)]
    holders = tuple(f"{name}." if name else "" for record in chosen for name in record.names)
    names |= {name for name in (*held, *constants) if name.startswith(holders)}
    kept = choice.places_of(held[name] for name in names & held.keys())
    kept |= _places_in(precision.instances, choice.places_of(held.values()))
    for record in records:  # which may hold weights that have other names, or none
        module = record.reference() if record.reference else None
        if module is not None and (record in chosen or not names.isdisjoint(record.names)):
            kept |= choice.places_of(choice.tensors_of(module))

    uses = dict.fromkeys(names, Use.KEPT)
    uses |= {each.name: Use.ARGUMENT for each in blueprint.inputs if each.role is Role.ARGUMENT}
    uses |= {name: choice.use_of(tensor, kept) for name, tensor in weights.items()}
    return Plan(precision.name, uses)


def _weights_held_by(traced: object) -> Mapping[str, Tensor]:
    """With the other names of tied weights, and those that the graph does not read."""
    if isinstance(traced, torch.export.ExportedProgram):
        return dict(traced.state_dict)
    return choice.named_weights(traced) if isinstance(traced, torch.nn.Module) else {}


def _places_in(modules: list[torch.nn.Module], known: set[int]) -> set[int]:
    places: set[int] = set()
    for module in modules:
        own = choice.places_of(choice.tensors_of(module))
        if own and own.isdisjoint(known):
            raise ArgumentError(
                f"keep_fp32: this {type(module).__name__} is no part of the trace; give its name"
            )
        places |= own
    return places
