"""Builds scripts for the VM with unscheduled kernels and no optimising pass."""

import functools

import pytest

from tracetune.base.target import Target
from tracetune.codegen.kernel.generate import generate_kernel
from tracetune.codegen.program.link import build_artifact
from tracetune.ir.passes.closures import lift_lambdas
from tracetune.ir.passes.legalization import legalize
from tracetune.ir.script.parser import parse
from tracetune.runtime.model import Model
from tracetune.schedules.schedule import Schedule

MODES = ("compiled", "bytecode")


def artifact_of(program, mode="compiled", target="native", weights=None, metadata=None):
    module = legalize(lift_lambdas(parse(program, weights))) if isinstance(program, str) else program
    machine = Target.parse(target)
    return build_artifact(
        module,
        machine,
        lambda symbol, kernel: generate_kernel(symbol, Schedule(kernel, machine)),
        mode,
        metadata,
    )


def model_of(program, mode="compiled", threads=None, **options):
    return Model(artifact_of(program, mode, **options), threads)


@pytest.fixture(params=MODES)
def build(request):
    """A test that takes this runs in both modes."""
    return functools.partial(model_of, mode=request.param)
