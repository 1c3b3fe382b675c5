"""Shares a budget among tasks, by the gain that each promises for the whole model."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tracetune.tuner.rounds import TaskTuner

# The share of its cost that the next trial is expected to save a task: PROMISE / trials ** FADING.
_PROMISE, _FADING, _HEAD_START = 0.4, 1.5, 8
_RECENT_TRIALS = 32
# Every task gets a round, and so a record, if that takes at most this share of what is left.
_SURVEY_SHARE = 0.4
_SETUP_SECONDS = 0.3
# A last round may run over by this much rather than be thrown away.
_GRACE_SECONDS = 0.2


@dataclass(frozen=True)
class Budget:
    """`seconds` count from `started`, a reading of `time.monotonic()`. None is no limit."""

    started: float
    seconds: float | None
    trials: int | None

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else max(self.seconds - self.seconds_spent, 0)

    @property
    def deadline(self) -> float:
        return math.inf if self.seconds is None else self.started + self.seconds + _GRACE_SECONDS

    def trials_left(self, spent: int) -> float:
        return math.inf if self.trials is None else self.trials - spent

    def share(self, part: float) -> Budget:
        return Budget(
            self.started, self.seconds and self.seconds * part, self.trials and int(self.trials * part)
        )


def weights(tuners: Sequence[TaskTuner]) -> dict[TaskTuner, float]:
    """What each task costs the model. Estimates are scaled to the runner's unit by those that have a cost."""
    ratios = [t.best_cost / t.task.rough_seconds for t in tuners if t.best_cost]
    scale = statistics.median(ratios) if ratios else 1.0
    return {t: t.task.calls * (t.best_cost or scale * t.task.rough_seconds) for t in tuners}


def next_round(tuners: Sequence[TaskTuner], seconds: float, trials: float) -> tuple[TaskTuner, int] | None:
    """The task to go on with, and its number of trials. None if no more fit in what is left."""
    seconds -= sum(tuner.seconds_to_confirm for tuner in tuners)
    if seconds <= 0 or trials <= 0:
        return None
    weight = weights(tuners)
    # The first task is started however little time there is, so that there is a result.
    setup = _SETUP_SECONDS if any(tuner.is_started for tuner in tuners) else -math.inf
    fitting = [
        t for t in tuners if not t.note and t.seconds_per_trial + (0 if t.is_started else setup) <= seconds
    ]
    unseen = [tuner for tuner in fitting if not tuner.is_started and not tuner.best_cost]
    survey_seconds = sum(_SETUP_SECONDS + tuner.round_size * tuner.seconds_per_trial for tuner in unseen)
    if unseen and survey_seconds <= _SURVEY_SHARE * seconds and len(unseen) <= trials:
        tuner, trials = max(unseen, key=weight.__getitem__), max(_SURVEY_SHARE * trials / len(unseen), 1)
    elif fitting:
        tuner = max(fitting, key=lambda tuner: weight[tuner] * _promise(tuner) / tuner.seconds_per_trial)
    else:
        return None
    return tuner, max(int(min(tuner.round_size, trials, seconds / tuner.seconds_per_trial)), 1)


def _promise(tuner: TaskTuner) -> float:
    """The expected relative gain of one more trial: what search usually brings, and what it just did."""
    usual = _PROMISE / (_HEAD_START + tuner.trials + tuner.earlier_trials) ** _FADING
    recent = tuner.curve[-_RECENT_TRIALS:]
    lately = max(1 - recent[-1] / recent[0], 0) / _RECENT_TRIALS if recent else 0
    return usual + lately / 4
