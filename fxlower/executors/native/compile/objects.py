"""From a routine to object code, through LLVM or from the disk cache."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.compile.llvm import Target, compile_all
from fxlower.executors.native.loader.artifact import ObjectCode
from fxlower.executors.native.loader.linker import LLVM_VERSION
from fxlower.host import HOST, Host, openmp
from fxlower.host.threads import default_count
from fxlower.runtime import cache

_alive: weakref.WeakValueDictionary[str, ObjectCode] = weakref.WeakValueDictionary()
_lock = threading.RLock()
HOST.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def object_code(routine: Routine, isa: Isa) -> ObjectCode:
    return object_codes([routine], isa)[0]


def object_codes(routines: Sequence[Routine], isa: Isa) -> list[ObjectCode]:
    """Each routine's object code. Equal routines are compiled once."""
    codes, missing = dict[str, ObjectCode](), dict[str, tuple[str, list[str]]]()

    with _lock:
        for each in routines:
            _find_or_generate(each, isa, codes, missing)
        with openmp.unpinned():
            objects = compile_all([text for text, _ in missing.values()], target_of(isa), default_count())
        for (symbol, (_, called)), (declared, image) in zip(missing.items(), objects, strict=True):
            key, imports = _key(symbol, isa), tuple(name for name in declared if name not in called)
            cache.store(key, f"{' '.join(called)}\n{' '.join(imports)}\n".encode() + image)
            codes[symbol] = _alive[key] = ObjectCode(key, symbol, tuple(codes[each] for each in called), imports, image)
    return [codes[each.symbol] for each in routines]


def _find_or_generate(
    routine: Routine, isa: Isa, codes: dict[str, ObjectCode], missing: dict[str, tuple[str, list[str]]]
) -> None:
    """`missing` gains the IR and the callees of each routine that has no code, after those of its callees."""
    if routine.symbol in codes or routine.symbol in missing:
        return
    if code := _cached(routine.symbol, isa):
        codes[routine.symbol] = code
        return
    fn = routine.build(isa)
    for callee in fn.callees.values():
        _find_or_generate(callee, isa, codes, missing)
    missing[routine.symbol] = fn.module(), list(fn.callees)


def target_of(isa: Isa, host: Host = HOST) -> Target:
    features = ",".join([*(f"+{name}" for name in isa.features), *(f"-{name}" for name in isa.absent)])
    return Target(host.triple.format(isa.architecture), isa.cpu, features, host.has_jit_link)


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
