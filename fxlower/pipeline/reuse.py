"""Keeps whole artifacts in the disk cache, so that a graph seen before passes through no stage."""

from collections.abc import Callable

from fxlower.ir import Graph
from fxlower.ops import TorchCall
from fxlower.planning.plans import Planned
from fxlower.runtime import cache
from fxlower.runtime.artifact import Artifact


def cached_plan(key: str, graph: Graph, plan: Callable[[], Planned]) -> Planned:
    """`graph` is as interpreted. An entry names the functions that stay in PyTorch by their order in that."""
    functions = [node.op.function for node in graph.walk() if isinstance(node.op, TorchCall)]

    def numbered() -> tuple[Artifact, list[int]]:
        (artifact, foreign), numbers = plan(), {function: at for at, function in enumerate(functions)}
        return artifact, [numbers[each] for each in foreign]

    artifact, called = cache.remembered(key, numbered, lambda entry: entry[0].is_plain_data)
    return Planned(artifact, [functions[at] for at in called])
