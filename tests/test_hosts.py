"""What can be checked of other systems and processors from this one."""

import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import fxlower
from benchmarks.suites import arm as estimates
from fxlower import ops, self_test
from fxlower.__main__ import main
from fxlower.executors.choice import executor_named
from fxlower.executors.native import isa
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.compile.dispatcher import Dispatch
from fxlower.executors.native.compile.llvm import Compiler
from fxlower.executors.native.compile.objects import target_of
from fxlower.executors.native.isa.arm import BASELINE
from fxlower.executors.native.isa.x86 import HASWELL
from fxlower.executors.native.micro import arm
from fxlower.host import HOST
from fxlower.host.posix import Linux, MacOS
from fxlower.host.windows import Windows
from tests.programs.models import Running, lowered
from tests.support import EXECUTORS

needs_native = pytest.mark.skipif("native" not in EXECUTORS, reason="this machine cannot run generated code")


@dataclass(frozen=True)
class Deep(Routine):
    """Its frame spans several pages."""

    def parameters(self, fn):
        return (fn.pointer_parameter("float"),)

    def emit(self, fn, place):
        frame = fn.allocate("float", 10_000)
        (frame + place.to("i64").load()).store(fn.call("cbrtf", "float", [place.load()]))
        place.store((frame + (place.to("i64") + 1).load()).load())


@pytest.mark.parametrize(
    ("host", "machine", "magic", "patterns"),
    [
        (Linux, HASWELL, b"\x7fELF", [r"\(%rdi\)", r"\scbrtf"]),
        (Windows, HASWELL, b"\x7fELF", [r"\(%rcx\)", "__chkstk", r"movabsq\s+\$cbrtf"]),
        (MacOS, HASWELL, b"\xcf\xfa\xed\xfe", [r"\(%rdi\)", r"\s_cbrtf"]),
        (MacOS, BASELINE, b"\xcf\xfa\xed\xfe", [r"\[x0\]", r"bl\s_cbrtf"]),
        (Linux, BASELINE, b"\x7fELF", [r"\[x0\]", r"bl\scbrtf"]),
    ],
)
def test_code_follows_each_systems_conventions(host, machine, magic, patterns):
    compiler, module = Compiler(target_of(machine, host())), Deep().build(machine).module()
    assert [each for each in patterns if not re.search(each, compiler.assembly(module))] == []
    imports, image = compiler.compile(module)
    assert (imports, image[:4]) == (["cbrtf"], magic)


@pytest.mark.parametrize("host", [Linux, MacOS])
def test_arm_code_reads_a_clock_that_user_processes_may(host):
    assert "CNTVCT_EL0" in Compiler(target_of(BASELINE, host())).assembly(Dispatch().build(BASELINE).module())


@pytest.mark.parametrize("micro", arm.MICROKERNELS, ids=repr)
def test_no_arm_tile_spills(micro):
    for tile in estimates.tiles(micro).values():
        loop = estimates.inner_loop(tile)
        assert sum(map(bool, map(estimates.MULTIPLY_ADD.search, loop))) >= micro.rows * micro.vectors * 2
        assert [line for line in loop if "[sp" in line] == []


@needs_native
def test_an_untested_platform_gets_onnx_unless_it_asks(monkeypatch, tmp_path):
    lowered(Running(), torch.ones(2, 4)).save(tmp_path / "model.fxl")
    fxlower.load(tmp_path / "model.fxl")
    monkeypatch.setattr(type(HOST), "tested_architectures", ())
    assert executor_named("auto").name == "onnx"
    with pytest.warns(UserWarning, match="untested on .* --self-test"):
        assert executor_named("native").name == "native"
    with pytest.warns(UserWarning, match="untested"):
        fxlower.load(tmp_path / "model.fxl", executor="native")


def test_an_unknown_processor_gets_onnx(monkeypatch):
    monkeypatch.setattr(isa, "of_host", lambda: None)
    assert executor_named("auto").name == "onnx"
    with pytest.raises(RuntimeError, match="needs x86-64"):
        executor_named("native")


@pytest.mark.parametrize("system", ["win32", "sunos5"])
def test_nothing_else_needs_posix(system, tmp_path):
    model, x = Running(), np.ones((2, 4), np.float32)
    lowered(model, torch.from_numpy(x)).save(tmp_path / "model.fxl")
    script = f"""
import mmap, os, sys
import numpy, onnxruntime, onnxscript, llvmlite.binding, sympy, platformdirs, tempfile
for name in "fork register_at_fork getuid geteuid sched_getaffinity sched_setaffinity fchmod uname".split():
    delattr(os, name)
for name in [name for name in vars(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))]:
    delattr(mmap, name)
sys.modules.update(fcntl=None, resource=None, pwd=None)
real, sys.platform = sys.platform, {system!r}
import fxlower.host
sys.platform = real
for executor in "auto", "numpy":
    print(*fxlower.load(sys.argv[1], executor=executor).run(numpy.ones((2, 4), numpy.float32)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.fxl"], text=True)
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), [model(torch.from_numpy(x)).detach()] * 2, 1e-5)


@needs_native
def test_the_self_test_passes_and_can_fail(monkeypatch, capsys):
    def status():
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code

    monkeypatch.setattr(sys, "argv", ["fxlower", "--self-test"])
    assert status() == 0
    monkeypatch.setattr(self_test, "CASES", {"norms": self_test.CASES["norms"]})
    monkeypatch.setattr(ops.Gelu, "expand", lambda self, x: x)
    assert status() == 1
    assert "wrong here for norms" in capsys.readouterr().err
