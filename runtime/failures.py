"""Why a program stops, and the errors that both modes make of it."""

from __future__ import annotations

from enum import IntEnum

from tracetune.base.errors import InputError
from tracetune.runtime import instructions as vm
from tracetune.runtime.native import Context
from tracetune.runtime.program import Function, Program
from tracetune.runtime.values import DTYPES_BY_CODE, Kind

# Frames are on the heap in both modes, so this guards memory, not a stack. Tail calls do not count.
MAX_DEPTH = 100_000
MAX_BYTES = 2**56


class Status(IntEnum):
    OK = 0
    PAUSED = 1  # so that the caller can attend to signals
    WANTS_EXTERN = 2
    CHECK_FAILED = 3
    KERNEL_FAILED = 4
    OVERFLOW = 5
    OUT_OF_MEMORY = 6
    TOO_DEEP = 7


_CAUSES = {
    Status.OVERFLOW: "the sizes are too large for 64-bit integers",
    Status.OUT_OF_MEMORY: "there is not enough memory for tensors of these sizes",
    Status.TOO_DEEP: f"recursion is more than {MAX_DEPTH} calls deep",
}


def failure(
    program: Program,
    function: Function,
    instruction: vm.Instruction,
    status: Status,
    actual: int = 0,
    expected: int = 0,
) -> InputError:
    if isinstance(instruction, vm.Require):
        cause = mismatch(instruction, actual, expected)
    elif isinstance(instruction, vm.CallKernel):
        cause = f"{instruction.name}: {program.kernels[instruction.kernel].errors[actual - 1]}"
    else:
        cause = _CAUSES[status]
    return InputError(f"{function.name}: {cause}")


def awaited_call(program: Program, context: Context, status: Status) -> vm.CallExtern:
    """The call of a registered function for which native code has stopped. Any other stop is raised."""
    number, position = divmod(context.position, 1 << 32)
    function = program.functions[number]
    instruction = function.code[position]
    if not isinstance(instruction, vm.CallExtern):
        raise failure(program, function, instruction, status, context.actual, context.expected)
    return instruction


def mismatch(check: vm.Require, actual: object, expected: object) -> str:
    def show(number: object) -> str:
        if check.shown == "number" or not isinstance(number, int):
            return str(number)
        if check.shown == "dtype":
            return DTYPES_BY_CODE[number]
        return "another object" if number == Kind.OBJECT else f"a {Kind(number).name.lower()}"

    if check.shown == "kind" and check.relation == "<=":
        return f"{check.subject}: expected a tensor or a scalar, got {show(actual)}"
    bound = {"==": "", "<=": "at most ", ">=": "at least "}[check.relation]
    return f"{check.subject}: expected {bound}{show(expected)}, got {show(actual)}"
