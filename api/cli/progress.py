"""Shows tuning as it goes: a live table on a terminal, plain lines elsewhere. Both go to stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tracetune.cli import output

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tracetune.tuner.progress import Progress, TaskStatus

HEADINGS = ("kernel", ">calls", ">share", ">trials", ">best", ">speed-up", ">of peak")
_SECONDS_BETWEEN_LINES = 2


def task_rows(tasks: Sequence[TaskStatus], unit: str, peak: float | None) -> Iterator[Sequence[object]]:
    """`peak` is the float32 arithmetic rate, which int8 kernels can exceed."""
    for task in tasks:
        best = task.best_cost
        speedup = task.default_cost / best if task.default_cost and best else None
        of_peak = f"{task.flops / best / peak:.0%}" if peak and best and unit == "seconds" else None
        cost = output.cost(best, unit)
        yield (
            task.description,
            task.calls,
            f"{task.share:.0%}",
            task.trials,
            cost,
            output.ratio(speedup),
            of_peak,
        )


@contextmanager
def showing_progress(peak: float | None) -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty() or output.console(stderr=True).is_dumb_terminal:
        yield _Lines()
        return
    from rich.live import Live

    console = output.console(stderr=True)
    # Redrawn only between measurements, which a thread of its own would disturb.
    with Live(
        "Reading the model...", console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        live.refresh()
        yield lambda progress: live.update(_screen(progress, peak, console.height), refresh=True)


class _Lines:
    def __init__(self) -> None:
        self._due: float | None = None

    def __call__(self, progress: Progress) -> None:
        if self._due is None:
            output.note(_heading(progress))
        if progress.trials and progress.seconds >= (self._due or 0):
            output.note(f"{progress.seconds:5.1f} s: {_status(progress)}")
            self._due = progress.seconds + max(_SECONDS_BETWEEN_LINES, progress.seconds / 10)
        self._due = self._due or 0


def _heading(progress: Progress) -> str:
    sizes = f" at {' '.join(output.shapes(progress.shapes))}" if progress.shapes else ""
    picked = f" (picked for {', '.join(progress.assumed)}; --shape sets others)" if progress.assumed else ""
    return f"Tuning {output.count(len(progress.tasks), 'workload')}{sizes}{picked}"


def _status(progress: Progress) -> str:
    left = "" if progress.seconds_left is None else f", {max(progress.seconds_left, 0):.0f} s left"
    if not progress.cost:
        return f"{output.count(progress.trials, 'trial')} recorded{left}"
    return (
        f"{output.count(progress.trials, 'trial')} recorded, {progress.failed} failed, kernels take "
        f"{output.cost(progress.cost, progress.unit)} ({output.ratio(progress.speedup)}){left}"
    )


def _screen(progress: Progress, peak: float | None, height: int) -> RenderableType:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    shown = progress.tasks[: max(1, height - 7)]
    parts: list[RenderableType] = [Text(output.plain(_heading(progress)), "bold")]
    parts.append(output.table(HEADINGS, task_rows(shown, progress.unit, peak), cut=True))
    if hidden := len(progress.tasks) - len(shown):
        parts.append(Text(f"and {hidden} lighter", "dim"))
    parts.append(Text(_status(progress)))
    if progress.seconds_left is not None:
        parts.append(ProgressBar(progress.seconds + progress.seconds_left, progress.seconds))
    return Group(*parts)
