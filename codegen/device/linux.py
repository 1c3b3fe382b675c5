"""Linux's system calls, without a C library.

llvmlite cannot assemble for another architecture, so the few instructions that LLVM IR cannot
express are kept as machine code.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntFlag

from tracetune.codegen.llvm.builder import FunctionBuilder, ModuleBuilder, Value, byte_string

# The largest page size in use, which is also that of Hexagon's emulator.
PAGE = 1 << 16
PRIVATE_ANONYMOUS = 0x22


class Access(IntFlag):
    NONE = 0
    READ = 1
    WRITE = 2
    EXECUTE = 4


# Each call's number on x86-64, and on the other two.
_NUMBERS = {
    "read": (0, 63),
    "write": (1, 64),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "sched_yield": (24, 124),
    "madvise": (28, 233),
    "setitimer": (38, 103),
    "gettid": (186, 178),
    "sched_setaffinity": (203, 122),
    "sched_getaffinity": (204, 123),
    "clock_gettime": (228, 113),
    "exit_group": (231, 94),
    "prlimit64": (302, 261),
    "getcpu": (309, 168),
}

# system_call(a, b, c, d, e, f, number)
# start_thread(flags, stack, function, argument), whose function must not return
# count_packets(), modulo 2 ** 32 and under the emulator alone
_MACHINE_CODE: Mapping[str, Mapping[str, str]] = {
    "x86_64": {
        # mov rax, [rsp + 8]; mov r10, rcx; syscall; ret
        "system_call": "488b442408 4989ca 0f05 c3",
        # mov r9, rcx; mov eax, 56; syscall; test eax, eax; jz child; ret; child: mov rdi, r9; call rdx
        "start_thread": "4989c9 b838000000 0f05 85c0 7401 c3 4c89cf ffd2",
    },
    "aarch64": {
        # mov x8, x6; svc 0; ret
        "system_call": "e80306aa 010000d4 c0035fd6",
        # mov x9, x2; mov x10, x3; mov x8, 220; svc 0; cbz x0, child; ret; child: mov x0, x10; blr x9
        "start_thread": "e90302aa ea0303aa 881b80d2 010000d4 400000b4 c0035fd6 e0030aaa 20013fd6",
    },
    "hexagon": {
        # r6 = memw(r29); trap0(#1); jumpr r31
        "system_call": "06c09d91 04c00054 00c09f52",
        # r0 = c20; jumpr r31
        "count_packets": "00c0146a 00c09f52",
    },
}


def call_number(name: str, architecture: str) -> int:
    return _NUMBERS[name][architecture != "x86_64"]


def define_machine_code(module: ModuleBuilder) -> None:
    for name, digits in _MACHINE_CODE[module.target.architecture].items():
        code = byte_string(bytes.fromhex(digits))
        module.globals[f"@{name}"] = f'@{name} = internal constant {code}, section ".text.{name}", align 16'


def as_word(fn: FunctionBuilder, value: Value | int) -> Value:
    word = fn.module.target.word
    if isinstance(value, int):
        return Value(word, str(int(value)))
    return fn.convert("ptrtoint", value, word) if value.type == "ptr" else fn.resize(value, word)


def system_call(fn: FunctionBuilder, call: str | Value, *arguments: Value | int) -> Value:
    """Its result, or the negated error number."""
    target = fn.module.target
    number = call_number(call, target.architecture) if isinstance(call, str) else call
    words = [as_word(fn, argument) for argument in (*arguments, *[0] * (6 - len(arguments)), number)]
    return fn.call(target.word, "@system_call", *words)
