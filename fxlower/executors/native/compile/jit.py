"""From a routine's description to machine code in this process, by way of two caches.

Equal routines share their code for as long as anything uses it; after that it is unmapped, and stays on disk.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.compile import cache
from fxlower.host import openmp, process


@dataclass(frozen=True)
class Code:
    """Callable at `address` while this object lives."""

    address: int
    library: llvm.ResourceTracker
    helpers: tuple[Code, ...]


_loaded: weakref.WeakValueDictionary[tuple[str, Target], Code] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()
_lock = threading.RLock()
process.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(routines: Sequence[Routine], target: Target) -> list[Code]:
    with _lock:
        return [_load(routine, target) for routine in routines]


def torch_library() -> Path:
    """The library through which OpenMP and SLEEF's vector functions resolve to the copies that PyTorch uses."""
    spec = find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent / "lib" / "libtorch_cpu.so"


@functools.cache
def torch_symbols() -> ctypes.CDLL:
    return ctypes.CDLL(str(torch_library()))


def _load(routine: Routine, target: Target) -> Code:
    if code := _loaded.get((routine.symbol, target)):
        return code
    helpers = {helper.symbol: _load(helper, target) for helper in routine.helpers(target)}
    key = hashlib.sha256(f"{_generator_version()} {target!r} {routine.symbol}".encode()).hexdigest()
    entry = cache.load(key)
    if entry is None:
        entry = _compiler(target).compile(routine)
        cache.store(key, entry)
    imports, _, image = entry.partition(b"\n")
    library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(routine.symbol)
    for name in imports.decode().split():
        owner = (name.startswith("omp_") and openmp.runtime()) or torch_symbols()
        address = helpers[name].address if name in helpers else ctypes.cast(owner[name], ctypes.c_void_p).value
        library.import_symbol(name, address)
    tracker = library.link(_linker(), f"library{next(_library_numbers)}")
    code = _loaded[routine.symbol, target] = Code(tracker[routine.symbol], tracker, tuple(helpers.values()))
    return code


class _Compiler:
    def __init__(self, target: Target) -> None:
        _initialize_llvm()
        self.target = target
        features = ",".join([*(f"+{name}" for name in target.features), *(f"-{name}" for name in target.absent)])
        self.machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
        )

    def compile(self, routine: Routine) -> bytes:
        """A line that names the imported symbols, then the object file."""
        with llvm.create_context() as context, llvm.parse_assembly(routine.llvm_ir(self.target), context) as module:
            module.triple = self.machine.triple
            module.data_layout = str(self.machine.target_data)
            module.verify()
            self._optimize(module)
            imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
            return " ".join(imports).encode() + b"\n" + bytes(self.machine.emit_object(module))

    def _optimize(self, module: llvm.ModuleRef) -> None:
        # Loops arrive vectorised and unrolled as they should be, so the standard pipeline would mostly waste time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_new_gvn_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self.machine, llvm.create_pipeline_tuning_options(speed_level=2)))


_compiler = functools.cache(_Compiler)


@functools.cache
def _initialize_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@functools.cache
def _linker() -> llvm.LLJIT:
    _initialize_llvm()
    # The default linker maps code and constants apart, and aborts the process if they land over 2 GiB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _generator_version() -> str:
    """Changes with anything, other than the routine and the target, that could change the generated code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    for source in _modules_in(resources.files("fxlower")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _modules_in(folder: Traversable) -> Iterator[Traversable]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _modules_in(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry
