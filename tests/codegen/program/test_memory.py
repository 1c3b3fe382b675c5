import itertools

import numpy as np
import pytest
from llvmlite import binding
from programs import artifact_of

from tracetune.codegen.program.memory import Launch, Need, Run, plan
from tracetune.codegen.program.native import program_ir
from tracetune.codegen.program.sizes import Sizes
from tracetune.runtime import instructions as vm


def evaluate(code, heap):
    def value(size):
        return size if isinstance(size, int) else heap[size]

    for step in (step for part in code if isinstance(part, vm.ShapeFunction) for step in part.steps):
        heap[step.target] = vm.SIZE_OPERATIONS[step.op](value(step.left), value(step.right))
    return value


@pytest.mark.parametrize("seed", range(30))
def test_live_blocks_never_overlap_at_any_size(seed):
    rng = np.random.default_rng(seed)
    amounts = [0, 64, 640, *map(vm.Slot, range(4))]
    launches, needs, last_use = [], {}, {}
    for number in range(40):
        read = [vm.Register(int(n)) for n in rng.integers(max(number - 6, 0), number, 2)] if number else []
        output, scratch = (Need(amounts[rng.integers(7)], 64 * int(rng.integers(12))) for _ in range(2))
        needs[vm.Register(number)] = output
        last_use |= dict.fromkeys([*read, vm.Register(number)], number)
        operands = tuple(vm.Operand(register, "int8", ()) for register in [vm.Register(number), *read])
        call = vm.CallKernel("", 0, operands[1:], operands[:1], (), None)
        launches.append(Launch(call, (output,), scratch, amounts[rng.integers(7)] if number % 3 == 0 else 0))
    code = plan(Run(tuple(launches)), (), Sizes("main", itertools.count(4)))
    calls = [part for part in code if isinstance(part, vm.CallKernel)]
    (reserve,) = (part for part in code if isinstance(part, vm.Reserve))

    for threads in (1, 3, 64):
        value = evaluate(code, {vm.Slot(n): 64 * int(rng.integers(100) ** 2) for n in range(4)})
        for number, (call, launch) in enumerate(zip(calls, launches, strict=True)):
            live = [register for register in needs if register.index <= number <= last_use[register]]
            blocks = [(value(calls[r.index].outputs[0].place.offset), value(needs[r].bytes)) for r in live]
            if call.scratch:
                length = value(launch.scratch.bytes) + threads * value(launch.scratch_per_thread)
                blocks.append((value(call.scratch.offset), length))
            end = 0
            for start, length in sorted(blocks):
                assert start >= end and start % 64 == 0
                end = start + length
            assert end <= value(reserve.shared) + threads * value(reserve.per_thread)


def test_tensors_take_over_from_those_of_their_size_within_a_budget():
    def offsets_and_total(lengths):
        operands = [(vm.Operand(vm.Register(n), "int8", ()),) for n in range(len(lengths))]
        launches = [
            Launch(vm.CallKernel("", 0, read, written, (), None), (Need(length, length),), Need(0, 0), 0)
            for read, written, length in zip([(), *operands], operands, lengths, strict=False)
        ]
        reserve, *calls = plan(Run(tuple(launches)), (), Sizes("main", itertools.count()))
        return [call.outputs[0].place.offset for call in calls], reserve.shared

    offsets, total = offsets_and_total([1024, 512, 256] * 4)
    assert offsets == offsets[:3] * 4 and total == 1024 + 512 + 256
    assert offsets_and_total([128 * n for n in range(200, 0, -1)])[1] <= 7 * 128 * 200


def chain(length, size):
    return f"def main(x: float32[{size}]):\n" + " x = -x\n" * length + " return x"


@pytest.mark.parametrize("size", ["1000", "n"])
def test_a_chain_takes_turns_between_two_blocks(build, size):
    addresses = set()
    model = build(chain(100, size))
    x = np.arange(1000, dtype=np.float32)
    model.instrumented(after=lambda event: addresses.add(event.outputs[0].ctypes.data))(x)
    assert len(addresses) == 3  # The third is the result's.
    assert all(address % 64 == 0 for address in addresses)
    assert model.artifact.program.functions[0].heap < 10
    assert model(x).tolist() == x.tolist()


def test_a_view_keeps_its_elements_alive(build):
    model = build("""
def main(x: float32[n * 2], n: Size):
    pairs = view(x + x, float32[n, 2])
    other = -(x * x)
    return pairs + view(other - x, float32[n, 2])
""")
    x = np.arange(6, dtype=np.float32)
    assert model(x, 3).tolist() == (x - x * x).reshape(3, 2).tolist()


def test_a_long_program_is_compiled_in_short_pieces():
    artifact = artifact_of(chain(2000, "n"), "bytecode")
    functions = program_ir(artifact.program, artifact.target).split("\ndefine ")
    assert max(function.count("\n") for function in functions) < 1000


@pytest.mark.parametrize("target", ["x86-64", "aarch64"])
def test_a_compiled_program_needs_no_library(target):
    script = """
def main(x: int8[n], c: Object):
    if c:
        return (x + x) * x, shape(n // 3)
    return x, shape_of(c)
"""
    artifact = artifact_of(script, target=target)
    for code in (artifact.boxes, artifact.objects[-1]):
        sections = binding.ObjectFileRef.from_data(code).sections()
        (names,) = (section.data() for section in sections if section.name() == b".strtab")
        ours = (b".", b"$", b"<", b"tracetune_", b"kernel_", b"block_", b"functions")
        assert all(name.startswith(ours) for name in names.split(b"\0") if name)
