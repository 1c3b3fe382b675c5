"""A runner that measures each trace once, and after that replays the result."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path

from tracetune.base.files import atomic_write
from tracetune.ir.loop.key import kernel_key
from tracetune.runners.cpu import CpuRunner
from tracetune.runners.protocol import Job, Measurement
from tracetune.schedules.trace import Trace


class ReplayRunner:
    """Searches that it serves see one cost for a trace, so noise favours none of them.

    The costs are kept in the file `path`. They hold for one machine and one code generator.
    """

    unit = "seconds"

    def __init__(self, runner: CpuRunner, path: Path) -> None:
        self.machine = runner.machine
        self._runner, self._path = runner, path
        self._costs: dict[str, dict[str, float | None]] = (
            json.loads(path.read_text()) if path.exists() else {}
        )

    def save(self) -> None:
        with atomic_write(self._path) as file:
            file.write(json.dumps(self._costs).encode())

    def best_known(self, job: Job) -> float:
        return min(filter(None, self._known(job).values()), default=math.inf)

    def measure(
        self, job: Job, traces: Sequence[Trace], best: float | None = None, deadline: float = math.inf
    ) -> list[Measurement]:
        known = self._known(job)
        if new := [trace for trace in traces if trace.fingerprint not in known]:
            lowest = self.best_known(job)
            # The middle of three looks: a lucky cost would stay the best known for good.
            looks = [list(self._runner.measure(job, new, lowest if known else None)) for _ in range(3)]
            for trace, *results in zip(new, *looks, strict=True):
                costs = [result.cost or math.inf for result in results]
                known[trace.fingerprint] = None if math.inf in costs else sorted(costs)[1]
        costs_now = [known[trace.fingerprint] for trace in traces]
        return [Measurement(cost) if cost else Measurement(None, "failed") for cost in costs_now]

    def confirm(self, job: Job, traces: Sequence[Trace], deadline: float = math.inf) -> list[Measurement]:
        return self.measure(job, traces)

    def _known(self, job: Job) -> dict[str, float | None]:
        return self._costs.setdefault(f"{kernel_key(job.kernel)} {job.sizes} {job.threads}", {})
