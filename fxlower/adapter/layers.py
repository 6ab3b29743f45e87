"""Names the layers that `precision` can narrow, and holds `keep_exact`'s patterns against those names."""

import collections
import difflib
import glob
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from fxlower.frontend import Lowered
from fxlower.ops import Tensor
from fxlower.passes.precision import Choose, Layer

NameOf = Callable[[Layer], str]
_OUTLIER = 64
"""In root mean squares of a matrix. Its largest weight is usually 10 to 40 of those."""


def layer_names(lowered: Lowered, weights: Mapping[int, torch.Tensor], root: torch.nn.Module | None) -> NameOf:
    """A layer's path in the compiled module.

    It is found by the layer's weight. A node's own path starts only at the function that Dynamo traced, and after a
    graph break several modules can share one graph.
    """
    owners, positions = collections.defaultdict(list), lowered.interface.input_positions
    for path, module in root.named_modules(remove_duplicate=False) if root is not None else ():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owners[id(tensor)].append(path)
    paths = {slot: owners[id(weights[at])] for slot, at in enumerate(positions) if at in weights}

    def name_of(layer: Layer) -> str:
        candidates, traced = [path for at in sorted(layer.weights) for path in paths[at]], layer.origin.module
        return max(candidates, key=lambda path: f".{path}".endswith(f".{traced}"), default=traced)

    return name_of


def is_trained(tensor: torch.Tensor, name: str) -> bool:
    """Whether it is a layer's weight. Any other tensor of a model, such as a filter bank, is never narrowed."""
    return isinstance(tensor, torch.nn.Parameter) or name.endswith("weight")


def has_outlier(weight: torch.Tensor) -> bool:
    """Whether a matrix holds a weight far above its others. Such layers make and remove massive activations."""
    if weight.dim() < 2 or not weight.numel() or not weight.is_floating_point() or weight.itemsize < 2:
        return False
    low, high = weight.detach().aminmax()
    return max(-float(low), float(high)) * math.sqrt(weight.numel()) > _OUTLIER * float(weight.detach().norm())


def all_but(patterns: Sequence[str], name_of: NameOf) -> Choose:
    def choose(layer: Layer, exact: Callable[[], Tensor], narrowed: Callable[[], Tensor]) -> Tensor | None:
        paths = _with_parents(name_of(layer))
        return None if any(_matches(path, pattern) for path in paths for pattern in patterns) else narrowed()

    return choose


def matching_patterns(patterns: Sequence[str], lowered: Lowered) -> tuple[str, ...]:
    """The patterns that name a module of this graph."""
    paths = _paths_in([lowered]) if patterns else ()
    return tuple(pattern for pattern in patterns if any(_matches(path, pattern) for path in paths))


def _paths_in(graphs: Sequence[Lowered]) -> set[str]:
    return {path for each in graphs for node in each.graph.walk() for path in _with_parents(node.origin.module)}


def require_matches(patterns: Sequence[str], graphs: Sequence[Lowered], root: torch.nn.Module | None) -> None:
    if not patterns:
        return
    paths = _paths_in(graphs) if root is None else {path for path, _ in root.named_modules(remove_duplicate=False)}
    for pattern in patterns:
        if not any(_matches(path, pattern) for path in paths):
            near = sorted(path for path in paths if fnmatchcase(path, f"*{glob.escape(pattern)}*"))[:3]
            near = near or difflib.get_close_matches(pattern, paths, cutoff=0)
            raise ValueError(f"the keep_exact pattern {pattern!r} matches no module; there are paths such as {near}")


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern)


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
