"""A PyTorch that is newer than any that was tested may lack a private name. That gets one clear error."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from importlib import resources
from types import ModuleType

import torch

OLDEST_TESTED, NEWEST_TESTED = (2, 13), (2, 16)


def is_newer_than_tested() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED


@contextlib.contextmanager
def importing_private_names(package: str) -> Iterator[None]:
    """Names that the package's modules import are missed at once. Those that its functions use are looked up here."""
    try:
        yield
        if is_newer_than_tested():
            for name, module in list(sys.modules.items()):
                if name.startswith(f"{package}.") and module.__package__ == package:
                    look_up_names(module)
    except (ImportError, AttributeError) as error:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TESTED, NEWEST_TESTED))
        raise ImportError(
            f"fxlower needs a part of PyTorch that version {torch.__version__} lacks ({error}). "
            f"Install a PyTorch from {oldest} to {newest}, or a newer fxlower."
        ) from error


def look_up_names(module: ModuleType) -> None:
    """Looks up each dotted name in a module's source that starts at a global, and each setting that it patches."""

    def value_of(node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            owner = value_of(node.value)
            return getattr(owner, node.attr) if isinstance(owner, ModuleType | type) else None
        return vars(module).get(node.id) if isinstance(node, ast.Name) else None

    package, _, name = module.__name__.rpartition(".")
    for node in ast.walk(ast.parse(resources.files(package).joinpath(f"{name}.py").read_bytes())):
        match node:
            case ast.Attribute():
                value_of(node)
            case ast.Call(ast.Attribute(ast.Attribute(attr="patch"), "object"), [owner, ast.Constant(str(name)), *_]):
                value_of(ast.Attribute(owner, name))
            case ast.Call(ast.Attribute(settings, "patch"), [], keywords):
                for each in keywords:
                    value_of(ast.Attribute(settings, str(each.arg)))
