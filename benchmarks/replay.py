"""A runner that measures each trace once, and after that replays the result."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tracetune.base.files import atomic_write
from tracetune.ir.loop.key import kernel_key
from tracetune.runners.cpu import CpuRunner
from tracetune.runners.protocol import Job, Measurement
from tracetune.schedules.trace import Trace

_BATCH = 12


class ReplayRunner:
    """Searches that it serves see one cost for a trace, so noise favours none of them.

    A job's first trace is timed again with every batch, which takes out drifts of the machine's speed.
    The costs are kept in the file `path`. They hold for one machine and one code generator.
    """

    unit = "seconds"

    def __init__(self, runner: CpuRunner, path: Path) -> None:
        self.machine = runner.machine
        self._runner, self._path = runner, path
        self._yardsticks: dict[str, Trace] = {}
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
        yardstick = self._yardsticks.setdefault(self._key(job), traces[0])
        new = [trace for trace in traces if trace.fingerprint not in known]
        for start in range(0, len(new), _BATCH):
            batch = [*new[start : start + _BATCH], yardstick]
            lowest = self.best_known(job) if known else None
            # The middle of three looks: a lucky cost would stay the best known for good.
            looks = [list(self._runner.measure(job, [yardstick, *batch], lowest))[1:] for _ in range(3)]
            costs = np.median([[result.cost or math.inf for result in look] for look in looks], axis=0)
            costs *= (known.get(yardstick.fingerprint) or costs[-1]) / costs[-1]
            for trace, cost in zip(batch, costs.tolist(), strict=True):
                if known and trace.fingerprint not in known and cost < self.best_known(job):
                    # It would set the goal for every search, so it must also win in turns.
                    usual, own = (r.cost or math.inf for r in self._runner.confirm(job, [yardstick, trace]))
                    cost = max(cost, own / usual * (known.get(yardstick.fingerprint) or usual))
                known.setdefault(trace.fingerprint, cost if cost < math.inf else None)
        costs_now = [known[trace.fingerprint] for trace in traces]
        return [Measurement(cost) if cost else Measurement(None, "failed") for cost in costs_now]

    def confirm(self, job: Job, traces: Sequence[Trace], deadline: float = math.inf) -> list[Measurement]:
        return self.measure(job, traces)

    def _known(self, job: Job) -> dict[str, float | None]:
        return self._costs.setdefault(self._key(job), {})

    def _key(self, job: Job) -> str:
        return f"{kernel_key(job.kernel)} {job.sizes} {job.threads}"
