"""Keeps whole artifacts in the disk cache, so that a graph seen before passes through no stage."""

import pickle
from collections.abc import Callable

from fxlower.executors.native.loader.artifact import is_all_native
from fxlower.ir import Graph
from fxlower.ops import TorchCall
from fxlower.planning.plans import Planned
from fxlower.runtime import cache


def cached_plan(key: str, graph: Graph, plan: Callable[[], Planned]) -> Planned:
    """`graph` is as interpreted. An entry names the functions that stay in PyTorch by their order in that."""
    functions = [node.op.function for node in graph.walk() if isinstance(node.op, TorchCall)]
    if entry := cache.load(key):  # Only this user can have written it, as with the machine code in it.
        artifact, called = pickle.loads(entry)
        return Planned(artifact, [functions[at] for at in called])
    planned = plan()
    if is_all_native(planned.artifact):
        numbers = {function: at for at, function in enumerate(functions)}
        cache.store(key, pickle.dumps((planned.artifact, [numbers[each] for each in planned.foreign])))
    return planned
