"""From one of Dynamo's graphs to the function that Dynamo calls."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from fxlower.adapter.compiled import Compiled, FindRoot, compile_graph, refining
from fxlower.adapter.fallbacks import report_refusal
from fxlower.dynamo.admission import admit_backward, admit_forward, require_no_tangents
from fxlower.dynamo.ledger import RECORDS, GraphRecord
from fxlower.dynamo.reuse import Known, Memory
from fxlower.executors.choice import executor_named
from fxlower.frontend import Lowered, Unfaithful, lower_captured, torch_private
from fxlower.ir.interface import Caller
from fxlower.options import Options
from fxlower.pipeline.cpython import unhindered
from fxlower.pipeline.observer import DUMP_VARIABLE
from fxlower.pipeline.progress import showing
from fxlower.pipeline.stages import Settings
from fxlower.runtime.cache import key as cache_key
from fxlower.runtime.function import Function


def compile_captured(
    module: GraphModule,
    examples: Sequence[Any],
    options: Options,
    finish: Callable[[Compiled], Function] = Compiled.function,
    listen: Callable[[Unfaithful], None] = lambda refusal: None,
    *,
    uses_cache: bool = True,
    find_root: FindRoot = torch_private.compiled_module,
    enter: Callable[[GraphRecord], None] = RECORDS.append,
) -> Callable[..., Any]:
    """Dynamo's graph gives one aten graph, or a forward and a backward one. `finish` makes a function of each."""

    record = GraphRecord(*torch_private.frame_being_compiled())

    def refuse(refusal: Unfaithful) -> None:
        listen(refusal)
        report_refusal(refusal, allowed=options.fallback)

    def function_of(lower: Callable[[], Lowered], options: Options, fingerprint: str | None = None) -> Function:
        compiled = compile_graph(lower, options, uses_cache=uses_cache, find_root=find_root, known_digest=fingerprint)
        graphs.append((compiled.lowered, compiled.fingerprint))
        record.fallbacks += dict.fromkeys(map(str, compiled.fallbacks))
        return _Restorable(compiled) if torch_private.is_compiling_ahead() else finish(compiled)

    def compile(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int] | None, caller: Caller) -> Function:
        if weights is None and caller is Caller.DYNAMO and not options.is_exact:
            warnings.warn(
                f"precision={options.precision!r} is not applied to a graph that needs gradients, which stays exact. "
                "For inference, call the model under torch.no_grad() or torch.inference_mode().",
                stacklevel=1,
            )
        if torch_private.is_compiling_ahead() and (weights is None or options.verify):
            raise ValueError("aot_compile is for inference without verify: call it under torch.no_grad()")
        chosen = replace(options, precision="exact") if weights is None else options
        function = function_of(partial(lower_captured, aten, inputs, weights or frozenset(), caller), chosen)
        return admit_backward(aten, function, refuse) if caller is Caller.AUTOGRAD else function

    def recall_or_capture() -> Callable[..., Any]:
        needs_source = options.verify or os.environ.get(DUMP_VARIABLE) or torch_private.is_compiling_ahead()
        memory = Memory.of(module) if uses_cache and not needs_source else None
        if memory and (known := memory.recall()):
            return known.call.of(function_of(lambda: known.lowered, options, known.fingerprint))
        from fxlower.frontend.capture.aot import capture  # Slow to import, and a known graph needs none of it.

        function, direct = capture(module, examples, compile)
        if memory and direct:
            memory.keep(Known(*graphs[0], direct))
        return function

    graphs: list[tuple[Lowered, str | None]] = []
    with showing(f"graph {len(RECORDS) + 1}"), showing("capture"):
        function = unhindered(partial(admit_forward, module, recall_or_capture, refuse, record))
    graphs.clear()
    enter(record)
    return function


class _Restorable:
    """A function that pickles as its core graph, which any processor can compile."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._function = compiled, compiled.function()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        require_no_tangents(args)
        return self._function(args)

    def __reduce__(self) -> tuple[Any, ...]:
        compiled = self._compiled
        return _restored, (cache_key(), compiled.lowered.without_source(), compiled.options, compiled.fingerprint)


def _restored(release: str, lowered: Lowered, options: Options, digest: str | None) -> _Restorable:
    if release != cache_key():
        raise RuntimeError("this function was saved by another version of fxlower: compile and save it again")
    settings = Settings(executor_named(options.executor))
    refine = refining(lowered.graph, settings)
    return _Restorable(Compiled(lowered, refine, settings.executor, options, settings.observer, lambda: None, digest))
