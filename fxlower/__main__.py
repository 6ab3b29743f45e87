"""`python -m fxlower`: what is installed and what this machine offers, or what a saved program takes and returns."""

import argparse
import platform
import sys
from importlib import metadata
from pathlib import Path

from fxlower.executors.native import executor as native
from fxlower.executors.native import isa
from fxlower.host import HOST
from fxlower.ir import dims
from fxlower.ir.interface import Role
from fxlower.programs import packed
from fxlower.programs.loaded import is_cached, load, naming
from fxlower.runtime import cache
from fxlower.runtime.convention import paths_of
from fxlower.saved import container
from fxlower.saved.decode import decode
from fxlower.saved.model import SavedFunction
from fxlower.saved.opened import OpenedFile

_PACKAGES = ("fxlower", "torch", "numpy", "onnxruntime", "onnxscript", "llvmlite")
_TASK_COMMANDS = "convert", "chat", "transcribe", "serve"

Rows = list[tuple[str, object]]


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in _TASK_COMMANDS:
        _run_task(sys.argv[1:])
    else:
        _show()


def _run_task(argv: list[str]) -> None:
    try:
        from fxlower.tasks import commands

        commands.main(argv)
    except ModuleNotFoundError as error:
        extra = "convert" if argv[0] == "convert" else "tasks"
        sys.exit(f'{error.name} is not installed: run pip install ".[{extra}]" in a clone of fxlower')


def _show() -> None:
    parser = argparse.ArgumentParser(
        "fxlower",
        description="Show this machine's set-up, or a saved program.",
        epilog=f"The commands {', '.join(_TASK_COMMANDS)} work with Hugging Face models. Each has its own --help.",
    )
    parser.add_argument("file", nargs="?", type=Path, help="a saved program, whose signature to print")
    parser.add_argument("--compile", action="store_true", help="compile it into the cache, for a quick start later")
    parser.add_argument("--verify-weights", action="store_true", help="compare its weights with their checksum")
    parser.add_argument("--clear-cache", action="store_true", help="delete compiled code and packed weights first")
    parser.add_argument("--self-test", action="store_true", help="check the native executor against numpy")
    arguments = parser.parse_args()
    if not arguments.file and (arguments.compile or arguments.verify_weights):
        parser.error("--compile and --verify-weights need a file")
    if arguments.clear_cache:
        cache.clear()
        packed.trim(0)
    if arguments.self_test:
        parser.exit(*_self_test())
    try:
        rows = _program(arguments.file, arguments.verify_weights) if arguments.file else _machine()
        if arguments.compile:
            load(arguments.file)
            if not is_cached(OpenedFile(arguments.file).contents):
                parser.exit(
                    1, f"nothing was cached: that needs the native executor, and leave to write {cache.directory()}\n"
                )
            rows.append(_cache())
    except (OSError, container.ProgramFileError) as error:
        parser.exit(1, f"{error}\n")
    for name, value in rows:
        print(f"{name:<14} {value}")


def _self_test() -> tuple[int, str | None]:
    from fxlower import self_test

    if not native.available():
        return 1, "the native executor cannot run on this machine, or in this process\n"
    print(isa.of_host())
    failed = []
    for name, has_passed in self_test.results():
        print(f"{name:<26} {'ok' if has_passed else 'WRONG'}", flush=True)
        failed += [name] * (not has_passed)
    return (
        (1, f"the native executor is wrong here for {', '.join(failed)}: use executor='onnx'\n")
        if failed
        else (0, None)
    )


def _machine() -> Rows:
    versions = {
        name: next((each.version for each in metadata.distributions(name=name)), "absent") for name in _PACKAGES
    }
    cpu = isa.of_host() or platform.machine()
    executor = "native" if HOST.picks_native("auto") and native.available() else "onnx"
    return [
        ("python", platform.python_version()),
        *versions.items(),
        ("cpu", cpu),
        ("auto executor", executor),
        _cache(),
        ("packed weights", f"{cache.directory(packed.FOLDER)} ({packed.size() / 2**20:.1f} MiB)"),
    ]


def _cache() -> tuple[str, object]:
    return "cache", f"{cache.directory()} ({cache.size() / 2**20:.1f} MiB)"


def _program(path: Path, verify_weights: bool) -> Rows:
    with naming(path):
        contents = OpenedFile(path).contents
        if verify_weights:
            contents.verify_tensors()
        program = decode(contents.text, container.types_of(contents.tensors))
    rows: Rows = [("format", contents.version)]
    for name, function in program.functions.items():
        rows += [("function", _spelled(name, []))] * (len(program.functions) > 1) + _signature(function)
    functions = program.functions.values()
    held = {each.name: each.type for one in functions for each in one.interface.arguments if each.role is Role.STATE}
    sizes = {
        "state": [dims.evaluate(each.numel, program.sizes) * each.dtype.itemsize for each in held.values() if each],
        "weights": [contents.tensors[name].nbytes for name in {name for each in functions for name in each.weights}],
    }
    rows += [("size", f"{_spelled(name, [])} = {size}") for name, size in program.sizes.items()]
    return rows + [(name, f"{len(each)} tensors, {sum(each) / 2**20:.1f} MiB") for name, each in sizes.items()]


def _signature(function: SavedFunction) -> Rows:
    (graph, interface, convention, *_), rows = function, Rows()
    for (name, *keys), argument in zip(paths_of(convention.parameters), interface.arguments, strict=False):
        value = argument.type or (repr(argument.constant) if argument.dim is None else argument.dim)
        rows.append(("input", f"{_spelled(name, keys)}: {value}"))
    for place, (kind, payload) in zip(paths_of(convention.returns), interface.results, strict=True):
        value = graph.outputs[payload].type if kind in ("tensor", "number") else repr(payload)
        rows.append(("output", f"{_spelled('result', list(place))}: {value}"))
    return rows


def _spelled(name: str, keys: list[object]) -> str:
    """A file's text must not steer the terminal."""
    return (name if name.isprintable() else repr(name)) + "".join(f"[{key!r}]" for key in keys)


if __name__ == "__main__":
    main()
