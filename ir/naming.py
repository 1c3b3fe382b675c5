"""Names that do not repeat."""

from __future__ import annotations

from collections.abc import Iterable


class UniqueNames:
    """Hands out each name once, numbering repeats, in constant time."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = dict.fromkeys(taken)
        self.repeats: dict[str, int] = {}

    def fresh(self, base: str) -> str:
        name = base
        while name in self.taken:
            self.repeats[base] = self.repeats.get(base, 0) + 1
            name = f"{base}_{self.repeats[base]}"
        self.taken[name] = None
        return name
