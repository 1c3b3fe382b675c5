"""The schedules that the rules can make of one kernel, as points with one option for each knob."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracetune.base.errors import ScheduleError, UsageError
from tracetune.base.target import Target
from tracetune.ir.loop.kernel import Kernel, Stage
from tracetune.schedules.schedule import Schedule
from tracetune.schedules.search.estimate import estimate
from tracetune.schedules.search.registers import forms, nearest
from tracetune.schedules.search.rules import Rules

Point = dict[str, int]
Rule = Callable[[Schedule], object]

_BUILT_IN = "built_in"
_DESCENT_ROUNDS = 3
_CLEAR_GAIN = 0.995
# The estimate compares schedules with different vector axes only roughly.
_CLEAR_GAIN_OF_FORM = 0.75


class Space:
    """Each of `rules` is a user's own way to schedule the whole kernel, with sampling instructions.

    One that does not suit a kernel raises `ScheduleError`.
    """

    def __init__(self, kernel: Kernel, target: Target, threads: int, rules: Sequence[Rule] = ()) -> None:
        if kernel.symbols:
            raise UsageError("a search space is for one size of a kernel; specialize it first")
        self.kernel, self.target, self.threads = kernel, target, threads
        self.knobs: dict[str, tuple[Any, ...]] = {}
        self._built_in = Rules(kernel, target, threads)
        self._rules: dict[str, Rule] = {}
        for number, rule in enumerate(rules):
            try:
                rule(Schedule(kernel, target, functools.partial(self._pick, {})))
            except ScheduleError:
                continue
            self._rules[f"{getattr(rule, '__name__', 'rule')}_{number}"] = rule
        self._first_guess = self.point_of(self.schedule({}).trace.decisions)

    def schedule(self, point: Mapping[str, int]) -> Schedule:
        """Knobs that `point` leaves out take the rules' first guess."""
        sch = Schedule(self.kernel, self.target, functools.partial(self._pick, point))

        def ask(name: str, options: Sequence[Any], default: Any) -> Any:
            if len(options) == 1:
                return options[0]
            # Recorded directly: half of a trace's calls are these, and their decisions need no checking.
            decision = self._pick(point, name, options, default)
            sch.calls.append(("sample_categorical", (name, self.knobs[name], decision), decision))
            return decision

        sch.checks_arguments = False
        rule = self._rules.get(ask("rule", (_BUILT_IN, *self._rules), _BUILT_IN))
        if rule is None:
            self._built_in.apply(sch, ask)
        sch.checks_arguments = True
        if rule is not None:
            rule(sch)
        return sch

    def default(self) -> Point:
        """The first guess, improved by descent on the analytic estimate."""
        return dict(self._default)

    def point_of(self, decisions: Mapping[str, Any]) -> Point:
        """The knobs that `decisions` speak of, at their nearest options, and the others at their first."""
        return {
            name: options.index(nearest(options, decisions[name])) if name in decisions else 0
            for name, options in self.knobs.items()
        }

    def point_near(self, decisions: Mapping[str, Any]) -> Point:
        """The default, changed as the decisions of a similar kernel's trace suggest."""
        return self._default | {name: n for name, n in self.point_of(decisions).items() if name in decisions}

    def why_not_tensorized(self) -> dict[str, str]:
        """The reason, for each reduction that no intrinsic can run."""
        reasons = {}
        for stage in self.kernel.stages:
            if isinstance(stage, Stage) and stage.reducer is not None:
                choices = forms(stage, self.target)
                if not any(form.intrinsic for form in choices):
                    given = (form.why_not_tensorized for form in choices if form.why_not_tensorized)
                    reasons[stage.name] = next(
                        given, "it is not a sum of products of two loads with an axis to vectorise"
                    )
        return reasons

    def _pick(self, point: Mapping[str, int], name: str, options: Sequence[Any], default: Any = None) -> Any:
        known = self.knobs.get(name) or self.knobs.setdefault(name, tuple(options))
        wanted = known[point[name]] if name in point else default
        return wanted if wanted in options else options[0] if wanted is None else nearest(options, wanted)

    @functools.cached_property
    def _default(self) -> Point:
        def cost(point: Point) -> tuple[float, Schedule | None]:
            try:
                schedule = self.schedule(point)
            except ScheduleError:
                return math.inf, None
            return estimate(schedule, self.threads), schedule

        # Only the knobs that were moved are fixed, so the guesses for the others follow them.
        moved: Point = {}
        lowest, best = cost(moved)
        current = self._first_guess
        for _ in range(_DESCENT_ROUNDS):
            before = lowest
            # Another form is judged last, or it would win against loops that are not yet in order.
            for name, options in sorted(self.knobs.items(), key=lambda knob: knob[0].endswith("form")):
                gain = _CLEAR_GAIN_OF_FORM if name.endswith("form") else _CLEAR_GAIN
                ends = (0, len(options) - 1)
                around = range(current[name] - 2, current[name] + 3)
                for index in sorted({*ends, *around}.intersection(range(len(options))) - {current[name]}):
                    seconds, schedule = cost(moved | {name: index})
                    if name != "rule" and schedule is not None and seconds < lowest * gain:
                        lowest, best, moved = seconds, schedule, moved | {name: index}
                assert best is not None
                current = self.point_of(best.trace.decisions) if lowest < before else current
            if lowest == before:
                break
        return current
