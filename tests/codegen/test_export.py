"""Models in C programs."""

import struct
import subprocess

import numpy as np
import onnx
import pytest
from commands import succeeds
from onnx_graphs import graph_model

import tracetune as tt
from tracetune.codegen.device.elf import Elf
from tracetune.codegen.device.libc import define_allocator, define_threads
from tracetune.codegen.device.linker import link_executable
from tracetune.codegen.device.linux import define_machine_code, system_call
from tracetune.codegen.llvm.builder import ModuleBuilder, Value, byte_string, i32, i64
from tracetune.codegen.llvm.machine import compile_object
from tracetune.runtime.values import DTYPE_CODES

MODEL = """(float[n, 2] x) => (float[n, 3] y) <float[2, 3] w = {%s, 2, 3, 4, 5, 6}> { y = MatMul (x, w) }"""
PROGRAM = r"""
#include <stdio.h>
#include "first.h"
#include HEADER

int main(void) {
    float x[] = {1, 10, 100, 1000};
    int64_t shape[] = {2, 2};
    tracetune_tensor input = {x, shape, 2, TRACETUNE_FLOAT32}, a, b;
    first_session *one = first_open(3);
    second_session *two = second_open(1);
    if (first_open(0) || first_run(one, &input, &a) || second_run(two, &input, &b)) return 1;
    printf("%d %d %g %g\n", a.rank, (int)a.shape[1], ((const float *)a.data)[3], ((const float *)b.data)[3]);
    shape[1] = 1;
    if (!first_run(one, &input, &a)) return 2;
    puts(first_error(one));
    first_close(one);
    second_close(two);
    return 0;
}
"""


@pytest.mark.parametrize("second", ["second.o", "libsecond.so"])
def test_two_models_in_a_c_program(tmp_path, second):
    for output, corner in (("first.o", 1), (second, 7)):
        onnx.save(graph_model(MODEL % corner), tmp_path / "model.onnx")
        succeeds("build", tmp_path / "model.onnx", "-o", tmp_path / output)
    (tmp_path / "main.c").write_text(PROGRAM.replace("HEADER", f'"{second.partition(".")[0]}.h"'))
    flags = ["-Wall", "-Werror", "-lm", "-pthread", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(["cc", "main.c", "first.o", second, *flags], cwd=tmp_path, check=True)
    numbers, error = subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()
    assert numbers == "2 3 4100 4700"
    assert error.startswith("main: ") and "x" in error


@pytest.mark.parametrize("name", ["hexagon-v73", "aarch64"])
def test_an_object_for_another_architecture(tmp_path, name):
    """The caller is in LLVM IR, which takes no cross compiler."""
    target, x = tt.Target.parse(name), np.float32([[1, 10], [100, 1000]])
    tt.export(tt.build(graph_model(MODEL % 1), target=target), tmp_path / "net.o")
    module = ModuleBuilder(target)
    define_machine_code(module)
    define_allocator(module)
    if not target.is_hexagon:
        define_threads(module)
    for symbol, data in {"@x": x.tobytes(), "@shape": struct.pack("<2q", *x.shape)}.items():
        module.globals[symbol] = f"{symbol} = internal constant {byte_string(data)}, align 8"
    tensor = f"{{ptr, ptr, i32, i32}} {{ptr @x, ptr @shape, i32 2, i32 {DTYPE_CODES['float32']}}}"
    module.globals["@input"] = f"@input = internal constant {tensor}"
    fn = module.function("_start", "void", [])
    session, output = fn.call("ptr", "@net_open", i32(1)), fn.alloca(24)
    status = fn.call("i32", "@net_run", session, Value("ptr", "@input"), output)
    system_call(fn, "write", 1, fn.load("ptr", output), i64(24))
    fn.call("void", "@net_close", session)
    system_call(fn, "exit_group", status)
    fn.ret()
    objects = [compile_object(str(module), target), (tmp_path / "net.o").read_bytes()]
    (program := tmp_path / "program").write_bytes(link_executable(objects, target))
    program.chmod(0o700)
    written = subprocess.check_output([f"qemu-{target.architecture}", program])
    np.testing.assert_array_equal(np.frombuffer(written, np.float32), (x @ [[1, 2, 3], [4, 5, 6]]).ravel())


def test_a_hexagon_library_needs_only_an_allocator(tmp_path):
    tt.export(tt.build(graph_model(MODEL % 1), target="hexagon-v68"), tmp_path / "libnet.so")
    symbols = list(Elf((tmp_path / "libnet.so").read_bytes()).global_symbols())
    assert {symbol.name for symbol in symbols if not symbol.is_defined} == {"malloc", "free"}
    assert {s.name for s in symbols if s.is_defined} == {"net_open", "net_run", "net_error", "net_close"}
