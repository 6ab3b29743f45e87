"""What a file keeps, and where it runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from torch import nn
from torch.testing import assert_close

import fxlower
from fxlower import ops
from fxlower.executors.native import executor as native
from fxlower.executors.native import isa
from fxlower.executors.native.isa.x86 import HASWELL
from fxlower.executors.native.loader import processor
from fxlower.ir import DType, Op
from fxlower.saved import container
from fxlower.saved.op_table import HOST_OPS, PLAIN_OPS
from fxlower.saved.opened import OpenedFile
from tests.programs.models import ANY, Medley, Running, lowered, medley, reloaded

FIXTURES = Path(__file__).parent / "fixtures"
needs_native = pytest.mark.skipif(not native.available(), reason="the native executor does not run here")


@torch.no_grad()
def test_every_kind_of_step_survives_a_file(executor, tmp_path):
    model = Medley()
    program = reloaded(medley(model, executor="numpy"), tmp_path, executor=executor, verify_weights=True)
    for tokens in (torch.tensor([7, 1, 5, 5, 0, 2, 3, 8]), torch.arange(23) % 9):
        scales = {"x": torch.randn(4, 1)}
        assert_close(program.run(tokens, scales=scales), model(tokens, scales=scales))
    with pytest.raises(IndexError, match="out of range"):
        program.run(torch.full((8,), 9), scales=scales)


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_file_of_each_version_still_gives_its_answers(version, executor):
    """The files are never written again. Eager gave the answers."""
    program = fxlower.load(FIXTURES / f"version{version}.fxl", executor=executor, verify_weights=True)
    for call in json.loads((FIXTURES / f"version{version}.json").read_text()):
        results = program(np.array(call["tokens"]), np.float32(call["scales"]))
        for result, expected in zip(results, call["results"], strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_each_op_is_saved_or_is_known_not_to_be():
    concrete = {each for name in ops.__all__ if isinstance(each := getattr(ops, name), type) and issubclass(each, Op)}
    abstract = {ops.Attending, ops.Composite, ops.Declared, ops.HostOp, ops.NarrowConv, ops.Nested, ops.Pointwise}
    unsaved = {
        ops.AsStrided,
        ops.Materialize,
        ops.OnFailure,
        ops.Snapshot,
        ops.Update,
        ops.TensorStaticInfoCast,
        ops.TorchCall,
    }
    assert concrete - abstract - unsaved == {each.kind for each in PLAIN_OPS.values()} | set(HOST_OPS.values())
    for kind, attributes in PLAIN_OPS.values():
        assert set(kind._field_names()) == set(attributes)


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.51), ("int8", 0.27), ("int4", 0.16)])
def test_a_file_keeps_its_precision(precision, share, executor, tmp_path):
    model, x = nn.Linear(512, 512), torch.randn(3, 512)
    program = lowered(model, x, precision=precision, executor=executor)
    assert_close(reloaded(program, tmp_path, executor=executor).run(x), program.run(x))
    assert (tmp_path / "model.fxl").stat().st_size < share * model.weight.nbytes


def test_tied_and_strided_weights_and_large_literals(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(300, 64), nn.Linear(64, 300, bias=False)
            self.head.weight, self.scale = self.table.weight, nn.Parameter(torch.randn(128)[::2])

        def forward(self, tokens):
            return self.head(self.table(tokens) * self.scale) + torch.tensor(np.arange(1500).reshape(5, 300).tolist())

    model, tokens = Tied(), torch.arange(5)
    assert_close(reloaded(lowered(model, tokens), tmp_path).run(tokens), model(tokens).detach())
    assert (tmp_path / "model.fxl").stat().st_size < 1.3 * model.table.weight.nbytes


def test_a_fallback_is_refused_with_its_op_and_line(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    with pytest.warns(fxlower.FallbackWarning):
        program = lowered(Spectrum(), torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"without PyTorch:\n  aten._linalg_det.default at .*test_saving.py:\d+: "):
        program.save(tmp_path / "model.fxl")
    assert not list(tmp_path.iterdir())


def test_a_weight_whose_dtype_has_changed_is_refused(tmp_path):
    program = lowered(model := nn.Linear(64, 16), torch.ones(1, 64), precision="int8")
    model.half()
    with pytest.raises(ValueError, match="its weight 'p_weight' has changed type"):
        program.save(tmp_path / "model.fxl")


def test_a_failed_save_leaves_the_old_file_and_a_loaded_program_outlives_its_file(tmp_path, monkeypatch):
    x, path = torch.ones(2, 4), tmp_path / "model.fxl"
    old, new = reloaded(lowered(nn.Linear(4, 3), x), tmp_path), lowered(nn.Linear(4, 3), x)
    answer, before = old.run(x), path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: os.stat(tmp_path / "absent"))
        with pytest.raises(FileNotFoundError):
            new.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    path.chmod(0o600)
    new.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert_close([old.run(x), fxlower.load(path).run(x)], [answer, new.run(x)])
    old.save(path)
    assert path.read_bytes() == before


def test_the_file_is_safetensors_and_names_no_folder(tmp_path):
    model = Running()
    lowered(model, torch.ones(2, 4)).save(path := tmp_path / "model.fxl")
    with safetensors.safe_open(path, "pt") as file:
        assert any(file.get_tensor(name).equal(model.linear.weight) for name in set(file.keys()) - {"program"})
        (function,) = json.loads(file.get_tensor("program").numpy().tobytes())["functions"].values()
        assert next(each[3] for each in function["origins"] if each[3]) == "models.py"
    assert os.fsencode(Path(__file__).parent) not in path.read_bytes()


def test_offsets_past_4_gib(tmp_path):
    """A sparse file, whose only written rows lie beyond what 32 bits can count."""
    rows, path = (1 << 22) + 8, tmp_path / "model.fxl"
    small = lowered(nn.Embedding(777, 256), torch.arange(2))._module.draft({})
    text = small.text.replace(b'"data":"CQMAAAAAAAA="', b'"data":"CABAAAAAAAA="')
    assert text != small.text, "the bound on the indices was not found"
    checksum = container._checksum(text, {"tensor0": (DType.F32, (rows, 256))})
    end = rows * 1024
    table = {
        "__metadata__": {"format": "fxlower", "version": "1", "checksum": checksum},
        "tensor0": {"dtype": "F32", "shape": [rows, 256], "data_offsets": [0, end]},
        "program": {"dtype": "U8", "shape": [len(text)], "data_offsets": [end, end + len(text)]},
    }
    with path.open("wb") as file:
        file.write((1016).to_bytes(8, "little") + json.dumps(table).encode().ljust(1016))
        file.seek(end - 1024, os.SEEK_CUR)
        file.write(np.arange(256, dtype=np.float32).tobytes() + text)
    assert fxlower.load(path, verify_weights=False).run(np.array([rows - 1, 0])).sum(1).tolist() == [32640, 0]


@needs_native
def test_exact_weights_are_read_from_the_mapped_file_and_the_cache_holds_none(tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path / "cache"))
    model, x = nn.Linear(64, 64), torch.ones(1, 64)
    program, path = reloaded(lowered(model, x), tmp_path), tmp_path / "model.fxl"
    cached = b"".join(each.read_bytes() for each in (tmp_path / "cache").rglob("*.*"))
    assert cached
    assert not any(each.detach().numpy().tobytes()[:32] in cached for each in model.parameters())
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(model.weight.detach().numpy().tobytes()))
        file.write(bytes(model.weight.nbytes))
    monkeypatch.setattr(OpenedFile, "require_unchanged", lambda self: None)
    assert_close(program.run(x)[0], model.bias.detach())


@needs_native
def test_another_processor_compiles_for_itself(tmp_path, monkeypatch):
    model, x = nn.Linear(128, 64), torch.randn(5, 128)
    answer = reloaded(lowered(model, x, precision="int8"), tmp_path).run(x)
    targets, compile = [], native.NativeExecutor.compile
    monkeypatch.setattr(
        native.NativeExecutor, "compile", lambda self, *args: targets.append(self.isa) or compile(self, *args)
    )
    assert fxlower.load(tmp_path / "model.fxl").run(x).equal(answer)
    assert not targets
    monkeypatch.setattr(isa, "of_host", lambda: HASWELL)
    monkeypatch.setattr(processor, "of_host", lambda: processor.Processor("another", HASWELL.features, ()))
    assert_close(fxlower.load(tmp_path / "model.fxl").run(x), answer)
    assert set(targets) == {HASWELL}


SERVE = """
import importlib.metadata, re, sys, time
wanted = {re.sub(r"[-_]", "", re.match(r"[\\w-]*", line)[0]) for line in open(sys.argv[2])} | {"fxlower", "mpmath"}

class OnlyThose:
    def find_spec(self, name, path, target):
        if path is None and name not in sys.stdlib_module_names and name.replace("_", "") not in wanted:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlyThose())
import fxlower, numpy as np
program = fxlower.load(sys.argv[1], threads=3)
result = program.run(np.ones((512, 256), np.float32))
time.sleep(0.5)
print(round(float(result[0, 0]), 3), "sympy" in sys.modules or "ml_dtypes" in sys.modules, len(sys._current_frames()))
"""


@needs_native
def test_serving_needs_only_the_listed_packages_and_a_warm_start_no_compiler(tmp_path):
    model, path = nn.Linear(256, 256), tmp_path / "model.fxl"
    lowered(model, torch.ones(2, 256), dynamic_shapes=[{0: ANY}]).save(path)
    command = [sys.executable, "-c", SERVE, path, Path(__file__).parents[2] / "requirements-serving.txt"]
    how = {"env": os.environ | {"FXLOWER_CACHE_DIR": str(tmp_path)}, "text": True}
    answer = round(model(torch.ones(256))[0].item(), 3)
    assert [subprocess.check_output(command, **how) for _ in range(2)] == [f"{answer} True 3\n", f"{answer} False 3\n"]


def test_the_command_prints_a_signature_and_fills_the_cache(tmp_path):
    command = [sys.executable, "-m", "fxlower", FIXTURES / "version1.fxl", "--compile", "--verify-weights"]
    printed = subprocess.check_output(command, env=os.environ | {"FXLOWER_CACHE_DIR": str(tmp_path)}, text=True)
    assert all(each in printed for each in ("scales['x']: f32[4,1]", "result['more'][0]: f32[4]", "state          1 t"))
    assert any(tmp_path.rglob("*.*")) == native.available()
    refused = subprocess.run([*command[:3], __file__], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("option", [{"threads": 0}, {"threads": 1.5}, {"executor": "gpu"}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* is not valid"):
        fxlower.load(FIXTURES / "version1.fxl", **option)


def test_a_pooled_sequence_can_be_saved(tmp_path):
    """torch's pooling to one element ends in an `as_strided` that moves nothing."""

    class Pooling(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.adaptive_avg_pool1d((x * 2).transpose(1, 2), 1)

    program = fxlower.lower(Pooling(), examples=[(torch.randn(2, 5, 8),), (torch.randn(3, 5, 8),)])
    assert_close(reloaded(program, tmp_path).run(x := torch.randn(4, 5, 8)), Pooling()(x))
