"""LLVM IR text to object code or assembly."""

from __future__ import annotations

import functools

from llvmlite import binding

from tracetune.base.target import Target


def compile_object(llvm_ir: str, target: Target) -> bytes:
    """A position-independent ELF object."""
    with binding.create_context() as context, _parse(llvm_ir, target, context) as module:
        return _machine(target).emit_object(module)


def compile_assembly(llvm_ir: str, target: Target) -> str:
    with binding.create_context() as context, _parse(llvm_ir, target, context) as module:
        return _machine(target).emit_assembly(module)


def _parse(llvm_ir: str, target: Target, context: binding.ContextRef) -> binding.ModuleRef:
    # A context of its own, since a context keeps every constant and type that it has ever seen.
    module = binding.parse_assembly(llvm_ir, context)
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


@functools.cache
def _machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # The baseline CPU plus the listed features: a named CPU would switch on others unasked.
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in sorted(target.features)),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
