"""What a search takes from the database before it starts."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tracetune.base.errors import ScheduleError
from tracetune.codegen.kernel.generate import GENERATOR_VERSION
from tracetune.database.database import Database
from tracetune.database.records import Record, TargetRecord, Trial, Workload
from tracetune.runners.faults import Cause
from tracetune.schedules.trace import Trace
from tracetune.tuner.candidates import Candidate
from tracetune.tuner.cost_model import MOST_SHARED_ROWS, CostModel
from tracetune.tuner.search import Search

_MOST_RECALLED, _MOST_HEARD = 400, 60
_NEIGHBOURS = 4
_MOST_RETRIES = 4


def teach(model: CostModel, database: Database, target: TargetRecord, width: int) -> None:
    """Gives `model` a bounded sample of all that was ever measured with `width` features."""
    for sample in database.training_sample(target, width, MOST_SHARED_ROWS):
        model.learn(sample.group, np.array([sample.features], np.float32), np.array([sample.cost]))


def resume(search: Search, trials: Sequence[Trial], width: int) -> int:
    """Keeps `search` from repeating `trials`, and has it learn from them. Returns how many count.

    A time-out may have been the machine's fault, so it gets one more try. Another generator's
    costs say nothing of today's code.
    """
    current = [trial for trial in trials if trial.generator == GENERATOR_VERSION]
    attempts = Counter(trial.fingerprint for trial in current)
    retries = [t for t in current if t.failure == Cause.TIMEOUT and attempts[t.fingerprint] == 1]
    search.tried |= attempts.keys() - {trial.fingerprint for trial in retries}
    start_from(search, retries[-_MOST_RETRIES:], "retry")
    looks = [t for t in current if t.cost and t.features is not None and len(t.features) == width]
    for trial in _some_of(looks, _MOST_RECALLED):
        with contextlib.suppress(ScheduleError):
            trace = Trace.from_json(trial.trace)
            point = search.pool.point_of(trace.decisions)
            search.recall(
                Candidate(trace, np.array(trial.features, np.float32), trial.origin, point), trial.cost
            )
    return len(attempts)


def start_near(search: Search, database: Database, workload: Workload, target: TargetRecord) -> None:
    """From the best traces of the nearest workloads, and from all that the very nearest has tried."""
    neighbours = database.neighbours(workload, target, _NEIGHBOURS)
    start_from(search, neighbours, "neighbour")
    trials = database.trials(neighbours[0].workload, neighbours[0].target) if neighbours else []
    for trial in _some_of([trial for trial in trials if trial.cost and not trial.verdict], _MOST_HEARD):
        with contextlib.suppress(ScheduleError):
            search.hear_of(Trace.from_json(trial.trace).decisions, trial.cost or 0)


def _some_of(trials: Sequence[Trial], count: int) -> list[Trial]:
    """The fastest, and as many again from all over the rest."""
    ranked, half = sorted(trials, key=lambda trial: trial.cost or 0), count // 2
    return ranked[:half] + ranked[half :: len(ranked) // half + 1]


def start_from(search: Search, earlier: Iterable[Record | Trial], origin: str) -> None:
    for record in earlier:
        with contextlib.suppress(ScheduleError):
            search.start_from(Trace.from_json(record.trace).decisions, origin)
