"""From LLVM IR to object files, on all cores. llvmlite runs one call at a time, so the helpers are processes.

Run as a program, this is such a helper. It imports only llvmlite.
"""

import contextlib
import functools
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

_LEAST_TEXT_FOR_A_HELPER = 150_000
"""Compiling this much takes about twice as long as starting one."""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    is_position_independent: bool


class Object(NamedTuple):
    imports: list[str]
    image: bytes


class Compiler:
    """Compiles for any instruction set and system, whether or not they are this machine's."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        reloc, model = ("pic", "small") if target.is_position_independent else ("static", "large")
        self._triple = target.triple
        self.machine = llvm.Target.from_triple(self._triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model
        )
        self._passes = _passes()  # Made once, since llvmlite never frees one.

    def compile(self, text: str) -> Object:
        with self._optimized(text) as module:
            imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
            return Object(imports, bytes(self.machine.emit_object(module)))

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


def compile_all(texts: Sequence[str], target: Target, cores: int) -> list[Object]:
    """The modules' object code. Each process gets an equal share of the text."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")  # It is not in a frozen application.
    count = max(min(cores, sum(map(len, texts)) // _LEAST_TEXT_FOR_A_HELPER), 1) if is_python else 1
    shares: list[list[str]] = [[] for _ in range(count)]
    for text in sorted(texts, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(text)
    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(_helper(share, target)) for share in shares[1:]]
        objects = {text: _compiler(target).compile(text) for text in shares[0]}
        for share, answer in zip(shares[1:], helpers, strict=True):
            objects.update(zip(share, answer(), strict=False))
    # What a helper failed at is compiled here, which raises the error if it was the text's fault.
    return [objects.get(text) or _compiler(target).compile(text) for text in texts]


@contextlib.contextmanager
def _helper(texts: list[str], target: Target) -> Iterator[Callable[[], list[Object]]]:
    """Starts one, and gives what waits for its answer. That is empty if the system allows no such process."""
    path = os.pathsep.join([str(Path(__file__).parents[__name__.count(".")]), *sys.path])
    command, variables = [sys.executable, "-S", "-P", "-m", __name__], os.environ | {"PYTHONPATH": path}
    try:
        with tempfile.TemporaryFile() as question:
            pickle.dump((texts, tuple(target)), question)
            question.seek(0)
            process = subprocess.Popen(command, stdin=question, stdout=subprocess.PIPE, env=variables)
    except OSError as error:
        logging.getLogger(__name__).info("kernels are compiled on one core: %s", error)
        process = None

    def answer() -> list[Object]:
        output = process and process.communicate()[0]
        return [Object(*each) for each in pickle.loads(output)] if output and process and not process.returncode else []

    with process or contextlib.nullcontext():
        yield answer


if __name__ == "__main__":
    asked, wanted = pickle.load(sys.stdin.buffer)
    pickle.dump([tuple(_compiler(Target(*wanted)).compile(each)) for each in asked], sys.stdout.buffer)
