"""Decides which schedules of one kernel are measured next."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracetune.base.errors import ScheduleError
from tracetune.schedules.schedule import Schedule
from tracetune.schedules.search.space import Point, Space
from tracetune.schedules.trace import Trace
from tracetune.tuner.candidates import Candidate, feature_row
from tracetune.tuner.cost_model import CostModel
from tracetune.tuner.sampler import OptunaSampler

_POOL_SIZE = 2000
_PARENTS = 6
_OPTUNA_SAMPLES = 2
_RANDOM_SHARE = 0.15
# A failure teaches the models as a candidate this many times slower than the best would.
_FAILURE_PENALTY = 10


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    predicted: float | None = None


class Search:
    """Optuna samples, mutation widens, the cost model ranks, and descent polishes the best.

    `widen` is the slow part and needs no fresh results, so it can run while candidates compile.
    """

    def __init__(
        self, space: Space, model: CostModel, workload: Hashable, seed: int = 0, use_optuna: bool = True
    ) -> None:
        self.space = space
        self.default = self.candidate(space.schedule(space.default()), "default")
        self._model, self._workload = model, workload
        self._random = random.Random(seed)
        self._sampler = OptunaSampler(seed)
        self._optuna_samples = _OPTUNA_SAMPLES if use_optuna else 0
        self._visited: set[frozenset[tuple[str, int]]] = set()
        self._tried: set[str] = set()
        self._pool: dict[str, Candidate] = {}
        self._seeds: list[Candidate] = []
        self._measured: list[tuple[float, Point]] = []
        # The best of the pool at the last ranking, and the latest that were handed out.
        self._promising: list[Point] = []
        self._descent: list[Candidate] = []
        self._descended_from: Point | None = None

    def point_of(self, trace: Trace) -> Point:
        """Only the knobs that `trace` asks about, since changing any other would change nothing."""
        decisions = trace.decisions
        return {
            name: position for name, position in self.space.point_of(decisions).items() if name in decisions
        }

    def candidate(self, schedule: Schedule, origin: str, trace: Trace | None = None) -> Candidate:
        trace = trace or schedule.trace
        return Candidate(trace, feature_row(schedule, self.space.threads), origin, self.point_of(trace))

    def start_from(self, decisions: Mapping[str, Any], origin: str) -> None:
        """Has the point nearest to another trace's decisions measured before any other."""
        if candidate := self._make(self.space.point_near(decisions), origin):
            self._seeds.append(candidate)

    def exclude(self, fingerprint: str) -> None:
        self._tried.add(fingerprint)
        self._pool.pop(fingerprint, None)

    def has_tried(self, fingerprint: str) -> bool:
        return fingerprint in self._tried

    def observe(self, candidate: Candidate, cost: float | None) -> None:
        """Takes in a measurement, or with None a failure."""
        self.exclude(candidate.fingerprint)
        if cost is None and not self._measured:
            return
        taught = cost or _FAILURE_PENALTY * self._measured[0][0]
        self._model.learn(self._workload, candidate.features[None], np.array([taught]))
        if candidate.point is not None:
            self._sampler.tell(candidate.point, taught)
        self.revise(candidate, cost)

    def revise(self, candidate: Candidate, cost: float | None) -> None:
        """Takes a better measurement for the choice of parents, so that luck does not lead the search."""
        self._measured = [pair for pair in self._measured if pair[1] != candidate.point]
        if cost and candidate.point is not None:
            self._measured = sorted([*self._measured, (cost, candidate.point)], key=lambda pair: pair[0])
            del self._measured[_PARENTS:]

    def widen(self, count: int) -> None:
        """Looks at `count` more points, and keeps the plausible ones for ranking."""
        default = self.default.point or {}
        sampled = (
            self._sampler.ask(self.space.knobs, default, self._optuna_samples) if self._optuna_samples else []
        )
        families = [
            [(point, "optuna") for point in sampled],
            [(point, "mutation") for _, point in self._measured],
            [(point, "mutation") for point in self._promising or [default]],
        ]
        families = [family for family in families if family]
        for point in sampled:
            self._make(point, "optuna")
        for _ in range(count):
            if self._random.random() < _RANDOM_SHARE:
                self._make(self.random_point(), "random")
            else:
                parent, origin = self._random.choice(self._random.choice(families))
                self._make(self._mutated(parent), origin)

    def propose(self, count: int) -> list[Proposal]:
        """Up to `count` candidates that have not been tried. None at all means that none was found."""
        self._descend()
        ranked = self.rank()
        scores = {candidate.fingerprint: score for candidate, score in ranked}
        descent = sorted(
            (c for c in self._descent if c.fingerprint in scores), key=lambda c: scores[c.fingerprint]
        )
        chosen: dict[str, Candidate] = {}
        for limit, candidates in [
            ((count + 1) // 2, self._seeds),
            (count // 4, descent),
            (count, _varied(ranked)),
            (count, (candidate for candidate, _ in ranked)),
        ]:
            stop = min(count, len(chosen) + limit)
            for candidate in candidates:
                if len(chosen) >= stop:
                    break
                if candidate.fingerprint not in self._tried:
                    chosen[candidate.fingerprint] = candidate
                    self.exclude(candidate.fingerprint)
        self._promising = [c.point for c in chosen.values() if c.point is not None]
        return [Proposal(candidate, scores.get(key)) for key, candidate in chosen.items()]

    def rank(self) -> list[tuple[Candidate, float]]:
        """The pool by predicted cost. What is far behind is dropped."""
        pool = list(self._pool.values())
        if not pool:
            return []
        scores = np.asarray(self._model.predict(self._workload, np.array([c.features for c in pool])))
        order = np.argsort(scores, kind="stable").tolist()
        for position in order[_POOL_SIZE:]:
            del self._pool[pool[position].fingerprint]
        ranked = [(pool[position], float(scores[position])) for position in order[:_POOL_SIZE]]
        self._promising = [c.point for c, _ in ranked[:_PARENTS] if c.point is not None]
        return ranked

    def random_point(self) -> Point:
        return {name: self._random.randrange(len(options)) for name, options in self.space.knobs.items()}

    def _make(self, point: Point, origin: str) -> Candidate | None:
        key = frozenset(point.items())
        if key in self._visited:
            return None
        self._visited.add(key)
        try:
            schedule = self.space.schedule(point)
        except ScheduleError:
            return None
        trace = schedule.trace
        fingerprint = trace.fingerprint
        if fingerprint not in self._tried and fingerprint not in self._pool:
            self._pool[fingerprint] = self.candidate(schedule, origin, trace)
        return self._pool.get(fingerprint)

    def _mutated(self, parent: Point) -> Point:
        """Changes a few knobs, mostly to a neighbouring option."""
        point = dict(parent)
        changes = min(self._random.choice((1, 1, 2, 2, 3, 4)), len(point))
        for name in self._random.sample(list(point), changes):
            options = len(self.space.knobs[name])
            step = (
                self._random.choice((-1, 1))
                if self._random.random() < 0.5
                else self._random.randrange(options)
            )
            point[name] = (point[name] + step) % options
        return point

    def _descend(self) -> None:
        """Lists what is one step from the best in any one knob."""
        if not self._measured or (best := self._measured[0][1]) is self._descended_from:
            return
        self._descended_from = best
        steps = [
            best | {name: position}
            for name in best
            for position in (best[name] - 1, best[name] + 1)
            if 0 <= position < len(self.space.knobs[name])
        ]
        self._visited -= {frozenset(point.items()) for point in steps}
        self._descent = [candidate for point in steps if (candidate := self._make(point, "descent"))]


def _varied(ranked: list[tuple[Candidate, float]]) -> Iterator[Candidate]:
    """One of each run of candidates that the model cannot tell apart."""
    previous = None
    for candidate, score in ranked:
        if score != previous:
            yield candidate
        previous = score
