"""Picks the traces that a build uses, and says where each came from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracetune.base.errors import Error
from tracetune.base.target import Target
from tracetune.codegen.kernel.generate import GENERATOR_VERSION
from tracetune.database.records import Record, TargetRecord
from tracetune.ir.loop.kernel import Kernel
from tracetune.runners.processor import cpu_model
from tracetune.schedules.intrinsics import INTRINSICS
from tracetune.schedules.lower import lower
from tracetune.schedules.schedule import Schedule
from tracetune.schedules.search.space import Space
from tracetune.schedules.trace import Trace
from tracetune.tuner.tasks import Task

# A trace tuned for sizes that are further off than this factor serves worse than the default.
_FURTHEST_FIT = 8


@dataclass(frozen=True)
class Version:
    """A kernel's code for one set of `sizes`, or with None for all others."""

    sizes: tuple[int, ...] | None
    from_database: bool
    # Why no record was used, or what is unusual about the one that was.
    note: str
    trace: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class KernelReport:
    key: str
    name: str
    description: str
    calls: int
    is_tunable: bool
    # The general one comes last.
    versions: tuple[Version, ...]

    @property
    def deciding(self) -> tuple[Version, ...]:
        """The versions that run at the sizes built for."""
        return self.versions[:-1] or self.versions

    @property
    def from_database(self) -> bool:
        return all(version.from_database for version in self.deciding)

    @property
    def note(self) -> str:
        return "; ".join(dict.fromkeys(version.note for version in self.deciding if version.note))


@dataclass(frozen=True)
class BuildReport:
    kernels: tuple[KernelReport, ...]
    # The combinations of sizes that have code of their own.
    shapes: tuple[Mapping[str, int], ...]
    notes: tuple[str, ...]

    @property
    def from_database(self) -> int:
        return sum(kernel.from_database for kernel in self.kernels)

    @staticmethod
    def from_json(data: Any) -> BuildReport:
        """The reverse of `dataclasses.asdict`."""

        def version(fields: Any) -> Version:
            return Version(**fields | {"sizes": None if fields["sizes"] is None else tuple(fields["sizes"])})

        kernels = [
            KernelReport(**k | {"versions": tuple(map(version, k["versions"]))}) for k in data["kernels"]
        ]
        return BuildReport(tuple(kernels), tuple(data["shapes"]), tuple(data["notes"]))


def is_for(recorded: TargetRecord, target: Target) -> bool:
    return recorded.name == target.name and frozenset(recorded.features) == target.features


def is_compatible(recorded: TargetRecord, target: Target) -> bool:
    """Tiles fit the vector registers, so with other vectors a trace serves worse than the default."""
    return (
        recorded.architecture == target.architecture
        and recorded.to_target().vector_bytes == target.vector_bytes
    )


def distance(recorded: TargetRecord, target: Target, threads: int) -> tuple[Any, ...]:
    """Orders measurements: by likeness of the target, then of the thread count, and then this machine's."""
    unlike = not is_for(recorded, target), len(target.features.symmetric_difference(recorded.features))
    ratio = max(recorded.threads, threads) / min(recorded.threads, threads)
    ties = -recorded.threads, recorded.machine, recorded.name, recorded.features
    return unlike, ratio, recorded.machine != cpu_model(), ties


@dataclass(frozen=True)
class Selector:
    """`records` holds the best few for each kernel key, or is None if there is no database."""

    records: Mapping[str, Sequence[Record]] | None
    target: Target
    threads: int

    def select(self, usual: Sequence[Task], wanted: Sequence[Task]) -> KernelReport:
        """For one kernel, given its tasks at the model's usual sizes and at the sizes built for."""
        valid = [task for task in wanted if not task.obstacle]
        typical = max([task for task in usual if not task.refusal] or valid or usual, key=_load)
        versions = [self._exact(task) for task in valid if task.sizes]
        versions.append(self._general(typical))
        shown = max(valid, key=_load, default=typical)
        calls = sum(task.calls for task in usual)
        return KernelReport(
            shown.key, shown.kernel.name, shown.description, calls, not shown.obstacle, tuple(versions)
        )

    def serving_targets(self) -> list[str]:
        """The names of those whose records may serve, the target's own first."""
        usable = self._nearest_first(record for some in (self.records or {}).values() for record in some)
        return list(dict.fromkeys([self.target.name, *(record.target.name for record in usable)]))

    def _exact(self, task: Task) -> Version:
        records = [record for record in self._usable(task) if record.workload.sizes == task.sizes]
        return self._first_that_replays(task, task.static, records, task.sizes)

    def _general(self, task: Task) -> Version:
        def misfit(record: Record) -> float:
            pairs = zip(record.workload.sizes, task.sizes, strict=False)
            return math.prod(max(a, b, 1) / max(min(a, b), 1) for a, b in pairs)

        records = [record for record in self._usable(task) if misfit(record) <= _FURTHEST_FIT]
        records.sort(
            key=lambda r: (not is_for(r.target, self.target), misfit(r), [-size for size in r.workload.sizes])
        )
        return self._first_that_replays(task, task.kernel, records, None)

    def _usable(self, task: Task) -> list[Record]:
        return self._nearest_first((self.records or {}).get(task.key, ()))

    def _nearest_first(self, records: Iterable[Record]) -> list[Record]:
        usable = [record for record in records if is_compatible(record.target, self.target)]
        return sorted(usable, key=lambda r: (distance(r.target, self.target, self.threads), r.rank))

    def _first_that_replays(
        self, task: Task, kernel: Kernel, records: Iterable[Record], sizes: tuple[int, ...] | None
    ) -> Version:
        notes = []
        for record in records:
            try:
                lower(Trace.from_json(record.trace).replay(kernel, self.target))
            except Error as error:
                notes.append(f"a recorded trace does not replay ({error})")
                continue
            if not is_for(record.target, self.target):
                if lacking := self._forgone(task, record):
                    notes.append(f"its records for {record.target.name} could not use {lacking}")
                    continue
                notes.append(f"tuned for a compatible CPU, {record.target.name}")
            if record.target.threads != self.threads:
                notes.append(f"tuned for {record.target.threads} threads, not {self.threads}")
            if record.generator != GENERATOR_VERSION:
                notes.append("measured with another version of the code generator")
            if record.workload.sizes != sizes and record.workload.sizes:
                notes.append(f"tuned at sizes {list(record.workload.sizes)}")
            return Version(sizes, True, "; ".join(dict.fromkeys(notes)), record.trace)
        note = "; ".join(dict.fromkeys(notes)) or self._why_none(task)
        return Version(sizes, False, note, self._default(task).trace.to_json())

    def _forgone(self, task: Task, record: Record) -> str:
        """An intrinsic of the default that the record's CPU lacks, and that no tuning makes up for."""
        used = (step.args[1] for step in self._default(task).trace.instructions if step.name == "tensorize")
        return next(
            (name for name in used if not INTRINSICS[name].features <= set(record.target.features)), ""
        )

    def _default(self, task: Task) -> Schedule:
        if task.refusal:
            return Schedule(task.kernel, self.target)
        space = Space(task.static, self.target, self.threads)
        return space.schedule(space.default())

    def _why_none(self, task: Task) -> str:
        if task.obstacle or self.records is None:
            return task.obstacle or "there is no database"
        if usable := self._usable(task):
            others = [str(list(sizes)) for sizes in sorted({record.workload.sizes for record in usable})]
            return f"no record at sizes {list(task.sizes)}, only at {', '.join(others[:4])}"
        if names := sorted({record.target.name for record in self.records.get(task.key, ())}):
            differing = " with other CPU features" if self.target.name in names else ""
            return (
                f"its records are for another target ({', '.join(names)}{differing}), not {self.target.name}"
            )
        return "the database has no record of it"


def _load(task: Task) -> float:
    return task.calls * task.flops
