"""Decides which schedules of one kernel are measured next."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracetune.schedules.search.space import Point, Space
from tracetune.tuner.candidates import Candidate
from tracetune.tuner.cost_model import CostModel
from tracetune.tuner.pool import Entry, Pool
from tracetune.tuner.sampler import OptunaSampler

OPTUNA_SAMPLES = 2
_PARENTS = 6
_RANDOM_SHARE = 0.15
_SHORTLIST = 1000
# By how much a prediction may be too high for each option that has never been measured.
DOUBT = 0.05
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

    def __init__(self, space: Space, model: CostModel, workload: Hashable, seed: int = 0) -> None:
        self.space, self.pool = space, Pool(space)
        self.default = self.pool.candidate(space.schedule(space.default()), "default")
        # Fingerprints of the traces that must not be proposed.
        self.tried: set[str] = set()
        self._model, self._workload = model, workload
        self._random = random.Random(seed)
        self._sampler = OptunaSampler(seed)
        self._seeds: list[Entry] = []
        self._fastest: list[tuple[float, Point]] = []
        self._uses: Counter[tuple[str, int]] = Counter((self.default.point or {}).items())
        # The points handed out last, whose costs may not be known yet.
        self._latest: list[Point] = []

    def start_from(self, decisions: Mapping[str, Any], origin: str) -> None:
        """Has the point nearest to another trace's decisions measured early, whatever its rank."""
        if entry := self.pool.add(self.space.point_near(decisions), origin):
            self._seeds.append(entry)

    def observe(self, candidate: Candidate, cost: float | None) -> None:
        """Takes in a measurement, or with None a failure."""
        self.tried.add(candidate.fingerprint)
        if cost is None and not self._fastest:
            return
        taught = cost or _FAILURE_PENALTY * self._fastest[0][0]
        self._model.learn(self._workload, candidate.features[None], np.array([taught]))
        if candidate.point is not None:
            self._sampler.tell(candidate.point, taught)
        self.revise(candidate, cost)

    def revise(self, candidate: Candidate, cost: float | None) -> None:
        """Takes a better measurement for the choice of parents, so that luck does not lead the search."""
        self._fastest = [pair for pair in self._fastest if pair[1] != candidate.point]
        if cost and candidate.point is not None:
            self._fastest = sorted([*self._fastest, (cost, candidate.point)], key=lambda pair: pair[0])
            del self._fastest[_PARENTS:]

    def widen(self, count: int) -> None:
        """Looks at `count` more points."""
        default = self.default.point or {}
        sampled = self._sampler.ask(self.space.knobs, default, OPTUNA_SAMPLES)
        for point in sampled:
            self.pool.add(point, "optuna")
        families = [
            (sampled, "optuna"),
            ([point for _, point in self._fastest], "mutation"),
            (self._latest or [default, *(entry.point for entry in self._seeds)], "mutation"),
        ]
        families = [family for family in families if family[0]]
        for _ in range(count):
            if self._random.random() < _RANDOM_SHARE:
                point = {
                    name: self._random.randrange(len(options)) for name, options in self.space.knobs.items()
                }
                self.pool.add(point, "random")
            else:
                parents, origin = self._random.choice(families)
                self.pool.add(self._mutated(self._random.choice(parents)), origin)

    def propose(self, count: int) -> list[Proposal]:
        """Up to `count` candidates that have not been tried. Fewer means that the pool has run dry."""
        steps = self._steps_from_the_best()
        ranked = self.pool.rank(functools.partial(self._model.predict, self._workload))
        chosen = self._take(self._seeds, (count + 1) // 2)
        chosen += self._take(sorted(steps, key=lambda entry: entry.predicted or math.inf), count // 4)
        chosen += self._take(self._optimistically(ranked[:_SHORTLIST]), count - len(chosen))
        chosen += self._take(ranked, count - len(chosen))
        self._latest = [proposal.candidate.point or {} for proposal in chosen]
        return chosen

    def _take(self, entries: Iterable[Entry], count: int) -> list[Proposal]:
        taken: list[Proposal] = []
        for entry in entries:
            if len(taken) >= count:
                break
            if entry in self.pool and (candidate := self.pool.take(entry)).fingerprint not in self.tried:
                self.tried.add(candidate.fingerprint)
                self._uses.update(entry.point.items())
                taken.append(Proposal(candidate, entry.predicted))
        return taken

    def _optimistically(self, entries: list[Entry]) -> Iterator[Entry]:
        """By predicted cost, less a bonus for options that have seldom been tried, kept up to date.

        By prediction alone, the trials would all go to variations of the best that change nothing.
        """
        options: dict[tuple[str, int], int] = {}
        rows = [[options.setdefault(item, len(options)) for item in entry.point.items()] for entry in entries]
        has_option = np.zeros((len(entries), len(options)), np.float32)
        for flags, row in zip(has_option, rows, strict=True):
            flags[row] = 1
        scores = np.log(np.maximum([entry.predicted or 0 for entry in entries], 1e-30))
        for _ in entries:
            doubts = np.array([1 / (1 + self._uses[option]) ** 2 for option in options], np.float32)
            # No matrix product: its threads would spin on while candidates are timed.
            best = int(np.argmin(scores - DOUBT * np.sqrt(np.einsum("eo,o->e", has_option, doubts))))
            scores[best] = np.inf
            yield entries[best]

    def _mutated(self, parent: Point) -> Point:
        """Changes a few knobs, often to a neighbouring option."""
        point = dict(parent)
        changes = min(self._random.choice((1, 1, 2, 2, 3, 4)), len(point))
        for name in self._random.sample(list(point), changes):
            options = len(self.space.knobs[name])
            is_near = self._random.random() < 0.5
            step = self._random.choice((-1, 1)) if is_near else self._random.randrange(options)
            point[name] = (point[name] + step) % options
        return point

    def _steps_from_the_best(self) -> list[Entry]:
        """Coordinate descent: what differs from the best by one option of one knob."""
        best = self._fastest[0][1] if self._fastest else {}
        steps = [
            self.pool.add(best | {name: option}, "descent")
            for name in best
            for option in (best[name] - 1, best[name] + 1)
            if 0 <= option < len(self.space.knobs[name])
        ]
        return [entry for entry in steps if entry]
