"""Optuna's view of a space: it suggests points where the measured ones were good."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tracetune.schedules.search.space import Point

if TYPE_CHECKING:
    import optuna

# Asking takes longer the more trials a study holds.
_MOST_TRIALS = 120
_FEWEST_TRIALS = 8


class OptunaSampler:
    """The study lives in memory and holds measured points only. The database is what lasts."""

    def __init__(self, seed: int) -> None:
        self._counts: dict[str, int] = {}
        self._seed = seed
        self._told: list[tuple[Point, float]] = []
        self._study: optuna.Study | None = None
        self._in_study = self._passed_on = 0

    def tell(self, point: Point, cost: float) -> None:
        self._told.append((point, cost))

    def ask(self, knobs: Mapping[str, tuple[Any, ...]], default: Point, count: int) -> list[Point]:
        """None while too little is known. `default` stands in for knobs that a trace did not ask about."""
        counts = {name: len(options) for name, options in knobs.items() if len(options) > 1}
        if len(self._told) < _FEWEST_TRIALS or not counts or not count:
            return []
        import optuna

        if counts != self._counts:  # A knob shows only once a schedule has led to it.
            self._counts, self._study = counts, None
        ranges: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, options - 1)
            for name, options in self._counts.items()
        }
        with _quietly():
            study = self._current_study(ranges, default)
            trials = [study.ask(ranges) for _ in range(count)]
            for trial in trials:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            return [trial.params for trial in trials]

    def _current_study(
        self, ranges: dict[str, optuna.distributions.BaseDistribution], default: Point
    ) -> optuna.Study:
        import optuna

        news: Sequence[tuple[Point, float]] = self._told[self._passed_on :]
        if self._study is None or self._in_study + len(news) > _MOST_TRIALS:
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=0,
                multivariate=True,
                constant_liar=False,
                seed=(self._seed + len(self._told)) % 2**32,
            )
            self._study, self._in_study = optuna.create_study(sampler=sampler), 0
            ranked = sorted(self._told, key=lambda told: told[1])
            # The best ones, and an even sample of the rest.
            best = _MOST_TRIALS // 6
            news = ranked[:best] + ranked[best :: max(1, math.ceil(len(ranked) / (2 * best)))]
        for point, cost in news:
            params = {name: point.get(name, default.get(name, 0)) for name in ranges}
            self._study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=cost))
        self._in_study += len(news)
        self._passed_on = len(self._told)
        return self._study


@contextmanager
def _quietly() -> Iterator[None]:
    """Optuna's settings are the whole process's, so the user's are put back."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
