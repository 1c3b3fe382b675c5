"""From a model and a database to native code."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

from tracetune import dump
from tracetune.base.errors import DatabaseError, UsageError
from tracetune.base.target import Target
from tracetune.codegen.kernel.generate import KernelCode, generate_kernel
from tracetune.codegen.program.link import build_artifact
from tracetune.database.database import Database
from tracetune.database.store import default_exists
from tracetune.ir.graph.nodes import Module
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.loop.key import kernel_key
from tracetune.ir.passes.kinds import module_pass
from tracetune.loading import model_of
from tracetune.precision import PrecisionReport, with_precision
from tracetune.runtime.artifact import Artifact, Mode, best_for_host
from tracetune.runtime.model import Model
from tracetune.samples import SampleSource
from tracetune.schedules.trace import Trace
from tracetune.sources import DatabaseSource, ModelSource, Passes, opened, read_program
from tracetune.tuner.programs import Program
from tracetune.tuner.selection import BuildReport, Selector
from tracetune.tuner.shapes import ShapeOption, resolve_shapes
from tracetune.tuner.tasks import Task, extract_tasks

# The attribute in which `ApplyDatabase` leaves its report, with every trace, as JSON.
_APPLIED = "schedules"
# The best record may no longer replay.
_RECORDS_PER_WORKLOAD = 3
_RECENT_SESSIONS, _MOST_RECORDED_SHAPES = 50, 16


def build(
    model: ModelSource,
    db: DatabaseSource = None,
    *,
    target: str | Target | Sequence[str | Target] = "native",
    shapes: ShapeOption = None,
    threads: int | None = None,
    mode: Mode = "compiled",
    strict: bool = False,
    precision: str | None = None,
    tolerance: float | None = None,
    inputs: SampleSource | None = None,
    passes: Passes = None,
) -> Model:
    """Compiles a model with the best schedules in `db`, and the analytic default where it has none.

    The result takes every size, and has code of its own for `shapes`: by default, for those that the
    model was tuned at. With `strict`, a kernel without a record is an error. See also `report_of`.
    Given several targets, the model runs the best for this CPU, and `save` writes them all to one file.
    `precision` is int8 or bf16. With `tolerance`, layers are lowered only while the outputs for the
    sample `inputs` stay that close to float32's.
    """
    if mode not in ("compiled", "bytecode"):
        raise UsageError(f"the mode must be compiled or bytecode, not {mode!r}")
    machines = _targets(target)
    trial = partial(build, db=db, target=machines, shapes=shapes, threads=threads, mode=mode, passes=passes)
    model = with_precision(model, precision, tolerance, inputs, best_for_host(machines), trial)
    program = read_program(model, passes)
    if _APPLIED in program.module.attrs and len(machines) > 1:
        raise UsageError(
            "ApplyDatabase has lowered this module for one target, so it cannot be built for several"
        )
    builds = [_artifact(program, db, machine, shapes, threads, mode, strict) for machine in machines]
    built = model_of(builds[machines.index(best_for_host(machines))], threads)
    built.builds = builds
    return built


def _targets(given: str | Target | Sequence[str | Target]) -> list[Target]:
    """In an order of their own, so that the artifact does not depend on the order given."""
    found = {Target.parse(name) for name in ([given] if isinstance(given, (str, Target)) else given)}
    names = [target.name for target in found]
    if not found:
        raise UsageError("give at least one target")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise UsageError(f"two targets are called {repeated[0]} but differ; native is the CPU as it is here")
    if len(found) > 1 and any(target.is_hexagon for target in found):
        raise UsageError("an artifact for Hexagon holds one target; build a file for each")
    return sorted(found, key=lambda target: (target.architecture, len(target.features), target.name))


def _artifact(
    program: Program,
    db: DatabaseSource,
    machine: Target,
    shapes: ShapeOption,
    threads: int | None,
    mode: Mode,
    strict: bool,
) -> Artifact:
    if _APPLIED in program.module.attrs and db is None and shapes is None:
        module, report = program.module, BuildReport.from_json(json.loads(program.module.attrs[_APPLIED]))
    else:
        module, report = _plan(program, db, machine, shapes, threads)
    if strict and (missing := [k for k in report.kernels if k.is_tunable and not k.from_database]):
        reasons = "".join(f"\n  {kernel.description}: {kernel.note}" for kernel in missing)
        raise DatabaseError(
            f"{len(missing)} of {len(report.kernels)} kernels have no record for {machine.name}:{reasons}"
        )
    versions = {kernel.key: kernel.versions for kernel in report.kernels}

    def generate(symbol: str, kernel: Kernel) -> KernelCode:
        if kernel_key(kernel) not in versions:
            raise UsageError(f"the kernel {kernel.name} was added or changed after ApplyDatabase had run")
        *exact, general = versions[kernel_key(kernel)]
        variants = {
            version.sizes: Trace.from_json(version.trace).replay(kernel.specialize(version.sizes), machine)
            for version in exact
            if version.sizes
        }
        schedule = Trace.from_json(general.trace).replay(kernel, machine)
        code = generate_kernel(symbol, schedule, variants)
        dump.kernel_generated(code, schedule, variants)
        return code

    metadata: dict[str, object] = {"model": program.name}
    if precision := PrecisionReport.of(program.module):
        metadata["precision"] = asdict(precision)
        report = replace(report, notes=(*report.notes, str(precision)))
    metadata["build"] = asdict(report)
    return build_artifact(module, machine, generate, mode, metadata)


def coverage(
    model: ModelSource,
    db: DatabaseSource = None,
    *,
    target: str | Target = "native",
    shapes: ShapeOption = None,
    threads: int | None = None,
    passes: Passes = None,
) -> BuildReport:
    """The report that `build` would give, without compiling."""
    return _plan(read_program(model, passes), db, Target.parse(target), shapes, threads)[1]


def report_of(model: Model, target: str | Target | None = None) -> BuildReport:
    """Which kernels of a built or loaded model came from the database, and why any did not.

    `target` picks one of the several that a model has just been built for.
    """
    wanted = Target.parse(target or model.target)
    if not (found := [artifact.metadata for artifact in model.builds if artifact.target == wanted]):
        raise UsageError(f"this model holds no build for {wanted.name}")
    if "build" not in found[0]:
        raise UsageError("this model was not made by tracetune.build, so it has no report")
    return BuildReport.from_json(found[0]["build"])


@module_pass(name="apply_database")
class ApplyDatabase:
    """Lowers a module and attaches the best schedules, so that `build` then needs no database."""

    def __init__(
        self,
        db: DatabaseSource = None,
        *,
        target: str | Target = "native",
        shapes: ShapeOption = None,
        threads: int | None = None,
        passes: Passes = None,
    ) -> None:
        self._options = db, Target.parse(target), shapes, threads
        self._passes = passes

    def __call__(self, module: Module) -> Module:
        lowered, report = _plan(read_program(module, self._passes), *self._options)
        return replace(lowered, attrs={**lowered.attrs, _APPLIED: json.dumps(asdict(report))})


def _plan(
    program: Program, db: DatabaseSource, target: Target, shapes: ShapeOption, threads: int | None
) -> tuple[Module, BuildReport]:
    if db is None and not default_exists():
        return _select(program, None, target, shapes, target.thread_count(threads))
    with opened(db, create=False) as database:
        return _select(program, database, target, shapes, target.thread_count(threads))


def _select(
    program: Program, database: Database | None, target: Target, given: ShapeOption, threads: int
) -> tuple[Module, BuildReport]:
    shapes = resolve_shapes(program.module, given)
    module, notes = program.lowered_as_recorded(database, target, threads, shapes)
    usual = _by_kernel(extract_tasks(module, resolve_shapes(program.module).combinations()))
    records = database.best_by_kernel(usual, _RECORDS_PER_WORKLOAD) if database else None
    selector = Selector(records, target, threads)
    combinations: list[Mapping[str, int]] = []
    if given:
        combinations += shapes.combinations()
        notes += [
            f"no size was given for {name}, so {shapes.sizes[name][0]} is assumed" for name in shapes.assumed
        ]
    elif database and shapes.sizes:
        tuned = (_tuned_combinations(program, database, name) for name in selector.serving_targets())
        combinations += next(filter(None, tuned), [])
    wanted = _by_kernel(extract_tasks(module, combinations))
    kernels = tuple(selector.select(tasks, wanted[key]) for key, tasks in usual.items())
    return module, BuildReport(kernels, tuple(combinations), tuple(notes))


def _tuned_combinations(program: Program, database: Database, target_name: str) -> list[Mapping[str, int]]:
    found: dict[tuple[int, ...], Mapping[str, int]] = {}
    for settings in database.recent_settings(program.key, target_name, _RECENT_SESSIONS):
        try:
            shapes = resolve_shapes(program.module, settings.get("shapes"))
        except UsageError:
            continue  # Another program's settings, from an import.
        if len(found) < _MOST_RECORDED_SHAPES:
            found |= {tuple(axes.values()): axes for axes in shapes.combinations()}
    return [found[sizes] for sizes in sorted(found)]


def _by_kernel(tasks: list[Task]) -> defaultdict[str, list[Task]]:
    grouped: defaultdict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        grouped[task.key].append(task)
    return grouped
