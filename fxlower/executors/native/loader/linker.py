"""Links object code into this process. Equal code is shared while anything uses it, and is then unmapped."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from fxlower.executors.native.loader import processor
from fxlower.executors.native.loader.artifact import ObjectCode
from fxlower.host import HOST

LLVM_VERSION = f"{llvmlite.__version__} {llvm.llvm_version_info}"


def describe_target() -> str:
    """All that the code for this machine depends on, besides the graph and fxlower itself."""
    return f"{LLVM_VERSION} {HOST.triple} {processor.of_host()} {HOST.l2_bytes()}"


@dataclass(frozen=True)
class Linked:
    """Callable at `address` while this object lives."""

    address: int
    code: ObjectCode
    library: llvm.ResourceTracker
    linker: llvm.LLJIT
    callees: tuple[Linked, ...]


_linked: weakref.WeakValueDictionary[str, Linked] = weakref.WeakValueDictionary()
_LIBRARIES_FOR_EACH_LINKER = 256
"""A linker keeps 10 KB for each library that it ever had, and searches them all. It goes with its last live one."""
_library_numbers = itertools.count()
_lock = threading.RLock()
HOST.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def link(code: ObjectCode) -> Linked:
    with _lock:
        if linked := _linked.get(code.key):
            return linked
        callees = tuple(map(link, code.callees))
        builder = llvm.JITLibraryBuilder().add_object_img(code.image).add_current_process().export_symbol(code.symbol)
        for callee in callees:
            builder.import_symbol(callee.code.symbol, callee.address)
        for name in code.imports:
            builder.import_symbol(name, HOST.address_of(name))
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_FOR_EACH_LINKER)
        library = builder.link(linker, f"library{number}")
        linked = _linked[code.key] = Linked(library[code.symbol], code, library, linker, callees)
        return linked


@functools.lru_cache(1)
def _linker(generation: int) -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=HOST.has_jit_link)
