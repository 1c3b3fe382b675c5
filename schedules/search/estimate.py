"""How long a static schedule should take, by analysis alone."""

from tracetune.schedules.search.costs import costs
from tracetune.schedules.state import ScheduleState

_CYCLES_A_SECOND = 3.5e9


def estimate(schedule: ScheduleState, threads: int) -> float:
    """Seconds, good enough for ranking. Loops that run as written count for nothing."""
    return costs(schedule, threads).cycles / _CYCLES_A_SECOND
