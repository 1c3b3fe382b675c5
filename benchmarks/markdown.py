"""Prints results as Markdown, a row at a time."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.comparison import TUNED, UNTUNED, Row
from benchmarks.limit import Machine
from tracetune.base.target import host
from tracetune.cli.output import cost, ratio


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_headings(title: str, headings: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    print_row(headings)
    print_row(["---", *["---:"] * (len(headings) - 1)])


def print_machine(machine: Machine) -> None:
    print(
        f"{host().name}, {machine.threads} threads. Peaks: {machine.fma_peak / 1e9:.0f} GFLOP/s in float32, "
        f"{machine.int8_peak / 1e9:.0f} GOP/s in int8. An empty call takes {cost(machine.empty_call)}."
    )


class ComparisonTable:
    def __init__(self, title: str, peers: Sequence[str]) -> None:
        self._peers = peers
        self._ratios: list[tuple[float, float, float]] = []
        figures = ["best peer / ours", "share of limit", "share of goal", "trials/s", "untuned build"]
        print_headings(title, ["case", TUNED, UNTUNED, *peers, *figures])

    def add(self, row: Row) -> None:
        times = [
            cost(row.seconds.get(name)) + (f" (wrong by {row.wrong[name]:.1e})" if name in row.wrong else "")
            for name in (TUNED, UNTUNED, *self._peers)
        ]
        name = TUNED if TUNED in row.seconds else UNTUNED
        ours, lead, of_goal = row.seconds[name], "-", "-"
        rivals = [row.seconds[peer] for peer in self._peers if peer not in row.wrong]
        if rivals and name not in row.wrong:
            best = min(rivals)
            goal = best / 2 if best / 2 >= row.limit else row.limit / 0.9
            self._ratios.append((best / ours, best / row.seconds[UNTUNED], goal / ours))
            lead, of_goal = ratio(best / ours), f"{goal / ours:.0%}"
        rate = "-" if row.trials_per_second is None else f"{row.trials_per_second:.1f}"
        share = f"{row.limit / ours:.0%}"
        print_row([row.name, *times, lead, share, of_goal, rate, cost(row.untuned_build_seconds)])

    def finish(self) -> None:
        if len(self._ratios) > 1:
            lead, untuned, of_goal = map(statistics.geometric_mean, zip(*self._ratios, strict=True))
            print(
                f"\nGeometric means: {ratio(lead)} the best peer ({ratio(untuned)} untuned), "
                f"and {of_goal:.0%} of the goal."
            )
