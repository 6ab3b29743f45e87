"""Links object code into this process. Equal code is shared while anything uses it, and is then unmapped."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from fxlower.executors.native.loader.artifact import ObjectCode
from fxlower.host import HOST

LLVM_VERSION = f"{llvmlite.__version__} {llvm.llvm_version_info}"


def describe_target() -> str:
    """All that the code for this machine depends on, besides the graph and fxlower itself."""
    return f"{LLVM_VERSION} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()} {HOST.l2_bytes()}"


@dataclass(frozen=True)
class Linked:
    """Callable at `address` while this object lives."""

    address: int
    code: ObjectCode
    library: llvm.ResourceTracker
    callees: tuple[Linked, ...]


_linked: weakref.WeakValueDictionary[str, Linked] = weakref.WeakValueDictionary()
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
        library = builder.link(_linker(), f"library{next(_library_numbers)}")
        linked = _linked[code.key] = Linked(library[code.symbol], code, library, callees)
        return linked


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps code and constants apart, and aborts the process if they land over 2 GiB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)
