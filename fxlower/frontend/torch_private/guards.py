"""The guards that Dynamo leaves out for speed, and without which a changed model would give its old answer."""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeDictSource
from torch._dynamo.variables import UnspecializedNNModuleVariable, UserDefinedObjectVariable
from torch._guards import Source

_GLOBAL_HOOKS = [f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_HOOKS = [name.removeprefix("_global") for name in _GLOBAL_HOOKS]
_HOOKS += ["_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"]
_hook_tables = operator.itemgetter(*_HOOKS)


@contextlib.contextmanager
def guarding_fully() -> Iterator[None]:
    """Dynamo then sees a new hook, parameters that have been tied, and a method that a class has had replaced.

    A class is guarded once in each graph, since guards for each of its objects would slow every call.
    """
    call, look_up = UnspecializedNNModuleVariable.call_function, UserDefinedObjectVariable.get_source_by_walking_mro
    seen: set[object] = set()

    def is_first(tx: Any, owner: Any, name: str | None = None) -> bool:
        is_seen = (key := (tx.output.root_tracer, type(owner.value), name)) in seen
        seen.add(key)
        return not is_seen

    def calling(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if is_first(tx, module):
            _guard_shortcut(tx, module)
        return call(module, tx, args, kwargs)

    def looking_up(owner: Any, tx: Any, name: str) -> Source:
        source: Source = look_up(owner, tx, name)
        if is_first(tx, owner, name):
            _guard_class_attribute(owner, name, source)
        return source

    with (
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, skip_no_tensor_aliasing_guards_on_parameters=False),
        mock.patch.object(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", _guard_empty_hooks),
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", calling),
        mock.patch.object(UserDefinedObjectVariable, "get_source_by_walking_mro", looking_up),
    ):
        yield


@functools.wraps(GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT, assigned=["__name__"])
def _guard_empty_hooks(builder: Any, guard: Any) -> None:
    """One guard for a module with no hook. Those for its six tables would be two fifths of all that a call checks."""
    module, is_usual = guard.originating_source.base, guard.originating_source.member in _HOOKS
    guarded = vars(builder).setdefault("modules_with_no_hook", set())
    if is_usual and module not in guarded and _has_no_hook(builder.get(module)):
        guarded.add(module)
        reason = [f"{module.name} has no hook"]
        builder.get_guard_manager_from_source(module).add_lambda_guard(_has_no_hook, reason, guard.user_stack)
    if not (is_usual and module in guarded):
        builder.SEQUENCE_LENGTH(guard)


def _has_no_hook(module: object) -> bool:
    try:
        return not any(_hook_tables(module.__dict__))
    except KeyError:  # A wrapper, which lends its module's tables.
        return False


def _guard_shortcut(tx: Any, module: Any) -> None:
    """Dynamo goes straight to `forward` if there are no global hooks, and `__call__` is PyTorch's own."""
    tables = (AttrSource(tx.import_source(torch.nn.Module.__module__), name) for name in _GLOBAL_HOOKS)
    install_guard(*(each.make_guard(GuardBuilder.SEQUENCE_LENGTH) for each in tables))
    if module.source:
        module.get_source_by_walking_mro(tx, "__call__")


def _guard_class_attribute(owner: Any, name: str, source: Source) -> None:
    """Dynamo guards the bases that lack it, but neither the class itself nor a method's code."""
    if name not in vars(kind := type(owner.value)):
        is_inherited = functools.partial(GuardBuilder.DICT_NOT_CONTAINS, key=name)
        install_guard(TypeDictSource(owner.cls_source).make_guard(is_inherited))
    attribute = inspect.getattr_static(kind, name)
    if isinstance(attribute, staticmethod | classmethod):
        attribute, source = attribute.__func__, AttrSource(source, "__func__")
    # While torch.fx traces in any thread, it replaces methods of Module itself.
    if isinstance(attribute, types.FunctionType) and attribute is not vars(torch.nn.Module).get(name):
        install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))
