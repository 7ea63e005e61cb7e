"""A dict of attributes or globals, whose entries are guarded as code names them."""

from __future__ import annotations

from rushlight._capture.guards import Check, Checks, Source
from rushlight._capture.holders import IN_CLASS, Access, Fields


class Namespace(Fields):
    def __init__(
        self, checks: Checks, entries: Source, owner: str, target: Source, access: Access
    ) -> None:
        super().__init__(target, lambda: entries.value, access, owner)
        self.entries = entries
        self.named: set[str] = set()  # every name looked up here, present or not
        self.has_attributes = False  # whether any attribute name may be looked up here
        self.is_of_module = False  # one whose every read the recording can see
        self.is_open = False  # whether code has taken the whole dict
        self._checks = checks
        self._is_fixed = False
        self._loads: dict[str, Check] = {}
        # Each check that no watched name has been added, and the names that were there before.
        self._vacancies: list[tuple[Check, frozenset[str]]] = []
        self._guard_vacancies()

    def _guard_vacancies(self) -> None:
        check = self._checks.test("lacks", self.entries, None, -1)
        self._vacancies.append((check, frozenset(self.before)))

    def fix(self) -> None:
        """Take it that no hook changes this one, as with a dataclass or a function's own."""
        self._is_fixed = True
        self.entries.load.once()
        self._vacancies[-1][0].once()

    def load(self, name: str) -> Source:
        path = f"{self.owner}{name}"
        source = self._checks.load("item", self.entries, path, self.before[name], name)
        self._loads[name] = source.load
        if self._is_fixed or (self.access is IN_CLASS and name.startswith("__")):
            source.load.once()
        return source

    def retire(self, changed: set[str]) -> None:
        """Stop checking what a pause has changed."""
        self._checks.retire([self._loads.pop(name) for name in changed & self._loads.keys()])
        check, present = self._vacancies[-1]
        if present != self.before.keys():
            self._checks.retire([check])
            self._guard_vacancies()

    def finish(self, attributes: frozenset[str]) -> None:
        """Complete the checks that depend on every name being known."""
        for check, present in self._vacancies:
            watched = attributes if self.has_attributes else frozenset()
            if absent := self.named - present:
                watched |= absent
            if watched or self.is_open:
                check.object = [None if self.is_open else watched, present, None]
            else:
                check.until = check.leg
