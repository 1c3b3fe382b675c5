"""The object code of the thread pool and the allocator, which are written in the .ll files here."""

from __future__ import annotations

import functools
from importlib import resources

from tracetune.base.target import Target
from tracetune.codegen.llvm.machine import compile_object

# The instruction for a turn of a spin loop, and the number of the futex system call.
_ARCHITECTURES = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", 202),
    "aarch64": ("call void @llvm.aarch64.isb(i32 15)", 98),
}

_SYSTEM = """
declare i64 @syscall(i64, ...)

define internal void @relax() nounwind {{
  {}
  ret void
}}

define internal void @futex(ptr %word, i64 %operation, i32 %value) nounwind {{
  %wide = zext i32 %value to i64
  call i64 (i64, ...) @syscall(i64 {}, ptr %word, i64 %operation, i64 %wide, ptr null)
  ret void
}}
"""


@functools.cache
def pool_object(target: Target) -> bytes:
    """Defines `tracetune_parallel_for`, `tracetune_allocate` and `tracetune_free` on Linux's libc."""
    if target.is_hexagon:
        from tracetune.codegen.device.serial_pool import serial_pool_object

        return serial_pool_object(target)
    files = resources.files(__package__)
    source = "".join(files.joinpath(f"{name}.ll").read_text() for name in ("pool", "workers", "allocator"))
    system = _SYSTEM.format(*_ARCHITECTURES[target.architecture])
    return compile_object(f'target triple = "{target.triple}"\n{source}{system}', target)
