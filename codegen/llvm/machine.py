"""LLVM IR text to object code or assembly."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding

from tracetune.base.target import Target

_options = threading.Lock()  # LLVM has one set for the whole process.


def compile_object(llvm_ir: str, target: Target) -> bytes:
    """A position-independent ELF object."""
    with _parsed(llvm_ir, target) as module:
        return _machine(target).emit_object(module)


def compile_assembly(llvm_ir: str, target: Target) -> str:
    with _parsed(llvm_ir, target) as module:
        return _machine(target).emit_assembly(module)


@contextmanager
def _parsed(llvm_ir: str, target: Target) -> Iterator[binding.ModuleRef]:
    # A context of its own, since a context keeps every constant and type that it has ever seen.
    with _options, binding.create_context() as context, binding.parse_assembly(llvm_ir, context) as module:
        module.data_layout = str(_machine(target).target_data)
        module.verify()
        # With 16 registers a tile takes them all, and the scheduler's early loads would push it out.
        binding.set_option("tracetune", f"-enable-misched={int(target.vector_registers > 16)}")
        yield module


@functools.cache
def _machine(target: Target) -> binding.TargetMachine:
    _initialize()
    features = [f"+{feature}" for feature in sorted(target.features)]
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=_baseline(target),
        # HVX's own float format is not IEEE 754.
        features=",".join([*features, "-hvx-qfloat"] if target.is_hexagon else features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # This pass, which regroups unaligned HVX accesses, aborts on valid code.
    binding.set_option("tracetune", "-hexagon-vector-combine=false")
    # This one regroups the integer sums of an unrolled tile, which then no longer fits in the registers.
    binding.set_option("tracetune", "-x86-machine-combiner=false")
    # A packet that stores a word and loads it back gets the old value under QEMU 7.2.
    binding.set_option("tracetune", "-slot1-store-slot0-load=false")
    # These Hexagon passes take two fifths of the time, and find next to nothing in our code.
    for option in ("-hexagon-bit", "-hexagon-insert", "-hexagon-loop-resched", "-rdf-opt"):
        binding.set_option("tracetune", f"{option}=false")
    binding.set_option("tracetune", "-disable-hexagon-amodeopt")


def _baseline(target: Target) -> str:
    """The CPU to which the listed features are added: a named one would switch on others unasked."""
    if target.is_hexagon:
        return max(feature for feature in target.features if "hvxv" in feature).replace("hvx", "hexagon")
    return "x86-64" if target.architecture == "x86_64" else "generic"
