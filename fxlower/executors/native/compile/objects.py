"""From a routine to object code, through LLVM or from the disk cache."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator

import llvmlite.binding as llvm

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.loader.artifact import ObjectCode
from fxlower.executors.native.loader.linker import LLVM_VERSION
from fxlower.host import HOST, Host
from fxlower.runtime import cache

_alive: weakref.WeakValueDictionary[str, ObjectCode] = weakref.WeakValueDictionary()
_lock = threading.RLock()
HOST.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def object_code(routine: Routine, isa: Isa) -> ObjectCode:
    """Equal routines are compiled once."""
    with _lock:
        return _cached(routine.symbol, isa) or _compiled(routine, isa)


def _key(symbol: str, isa: Isa) -> str:
    return cache.key(LLVM_VERSION, HOST.triple, repr(isa), symbol)


def _cached(symbol: str, isa: Isa) -> ObjectCode | None:
    """An entry is a line that names the routines that it calls, one for what else it imports, and the object file."""
    key = _key(symbol, isa)
    if (code := _alive.get(key)) or (entry := cache.load(key)) is None:
        return code
    called, imports, image = entry.split(b"\n", 2)
    callees = [_cached(name, isa) for name in called.decode().split()]
    if None in callees:
        return None
    code = _alive[key] = ObjectCode(key, symbol, tuple(filter(None, callees)), tuple(imports.decode().split()), image)
    return code


def _compiled(routine: Routine, isa: Isa) -> ObjectCode:
    fn, key = routine.build(isa), _key(routine.symbol, isa)
    callees = tuple(object_code(each, isa) for each in fn.callees.values())
    declared, image = _compiler(isa).compile(fn.module())
    imports = tuple(name for name in declared if name not in fn.callees)
    cache.store(key, f"{' '.join(fn.callees)}\n{' '.join(imports)}\n".encode() + image)
    code = _alive[key] = ObjectCode(key, routine.symbol, callees, imports, image)
    return code


class Compiler:
    """For any instruction set and system, whether or not they are this machine's."""

    def __init__(self, isa: Isa, host: Host = HOST) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        features = ",".join([*(f"+{name}" for name in isa.features), *(f"-{name}" for name in isa.absent)])
        self._triple = host.triple.format(isa.architecture)
        reloc, model = ("pic", "small") if host.has_jit_link else ("static", "large")
        self.machine = llvm.Target.from_triple(self._triple).create_target_machine(
            cpu=isa.cpu, features=features, opt=2, reloc=reloc, codemodel=model
        )
        self._passes = _passes()  # Made once, since llvmlite never frees one.

    def compile(self, text: str) -> tuple[list[str], bytes]:
        """The functions that it imports, and the object file."""
        with self._optimized(text) as module:
            imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
            return imports, bytes(self.machine.emit_object(module))

    def assembly(self, text: str) -> str:
        with self._optimized(text) as module:
            return str(self.machine.emit_assembly(module))

    @contextlib.contextmanager
    def _optimized(self, text: str) -> Iterator[llvm.ModuleRef]:
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = self._triple, str(self.machine.target_data)
            module.verify()
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            self._passes.run(module, llvm.create_pass_builder(self.machine, options))
            yield module


def _passes() -> llvm.ModulePassManager:
    """Loops arrive vectorised and unrolled as they should be, so the standard pipeline would mostly waste time."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    return passes


_compiler = functools.cache(Compiler)
