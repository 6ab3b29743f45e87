"""Runs Dynamo for the functions of one model, and keeps count of what came of that."""

import collections
import functools
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fxlower.adapter.fallbacks import report_refusal
from fxlower.dynamo import counts
from fxlower.dynamo.compilation import compile_captured
from fxlower.dynamo.ledger import RECORDS, THREAD, GraphBreak, GraphRecord, ModelRecord
from fxlower.frontend import RECURRENT_LAYERS, Unfaithful, disturbs_tracing, torch_private
from fxlower.host import HOST
from fxlower.options import Options
from fxlower.pipeline.cpython import unhindered
from fxlower.pipeline.progress import showing
from fxlower.verification import function_of

RECOMPILE_LIMIT = 32
"""The most graphs for each function of each model. A decoder needs a graph for each way of generating."""
_MOST_TRACES = 256
"""The most traces of one function for one model, with those that failed or whose graphs Dynamo has dropped."""

_Traced = tuple[torch_private.ConvertFrameReturn, list[tuple[str, str, int]]]
"""What came of a frame, and its graph breaks."""


class Tracer:
    """Dynamo keeps it for good, so it holds the model weakly, and lets go of the code when the model goes."""

    def __init__(self, model: nn.Module, dynamic: bool | None, options: Options) -> None:
        self.dynamic, self.options, self.record = dynamic, options, ModelRecord()
        self._model, self._functions = weakref.ref(model), list[Callable[..., Any]]()
        self._traces: collections.Counter[types.CodeType] = collections.Counter()
        self._untraceable: set[types.CodeType] = set()
        self._thread, self._is_counting = threading.local(), False
        self.compile = torch_private.dynamo(
            self._backend, self._around_frame, dynamic=dynamic, recompile_limit=RECOMPILE_LIMIT
        )
        weakref.finalize(model, self._let_go)

    def _let_go(self) -> None:
        self._functions.clear()
        HOST.trim_heap()

    def call(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function` is what `compile` gave, or one that runs in eager."""
        self.record.calls += 1
        self._thread.name, self._thread.failures, graphs_before = name, {}, THREAD.graphs_run
        results = torch_private.despite_other_tracers(function, args, kwargs)
        self.record.calls_in_eager += THREAD.graphs_run == graphs_before
        for code, error in self._thread.failures.items():  # Eager ran it, so the fault was not in its inputs.
            self._give_up(code, error)
        return results

    def _around_frame(self, code: types.CodeType, convert: torch_private.Convert) -> Any:
        if code in self._untraceable:
            return torch_private.SKIP_FOR_GOOD
        self._traces[code] += 1
        try:
            outcome, breaks = self._trace(convert, code)
        except torch_private.TRACING_ERRORS as error:
            self._thread.failures[code] = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            return torch_private.SKIP_ONCE
        if outcome.guarded_code is None and any(torch_private.is_at_a_count(code, *each) for each in breaks):
            outcome, breaks = self._trace_with_counts(convert, code) or (outcome, breaks)
        self.record.graph_breaks.update(dict.fromkeys(GraphBreak(*each) for each in breaks))
        return outcome

    def _trace(self, convert: torch_private.Convert, code: types.CodeType) -> _Traced:
        with (
            torch_private.tracing_a_model(may_pass_the_process_limit=self._traces[code] <= _MOST_TRACES),
            torch_private.guarding_fully(),
            torch_private.repeating_blocks(disturbs_tracing),
            torch_private.python_kernels_replaced(RECURRENT_LAYERS),
            torch_private.graph_breaks() as breaks,
            showing(f"graph {len(self.record.graphs) + 1} of {self._thread.name}"),
            showing("trace"),
        ):
            outcome = unhindered(convert)
        return outcome, breaks

    def _trace_with_counts(self, convert: torch_private.Convert, code: types.CodeType) -> _Traced | None:
        """Traces again a function that Dynamo would leave in eager since its loop, as over experts, counts a mask.

        None if it must stay in eager. Its callers are not traced so, and thus all layers share its graph.
        """
        self._is_counting = True
        try:
            with torch_private.capturing_counts():
                return self._trace(convert, code)
        except Exception as error:
            if counts.is_refusal(error):
                return None
            raise
        finally:
            self._is_counting = False

    def _give_up(self, code: types.CodeType, error: str) -> None:
        reason = f"Dynamo cannot trace {code.co_qualname} ({error})"
        report_refusal(Unfaithful(reason), allowed=self.options.fallback)
        self._untraceable.add(code)
        self.record.graph_breaks[GraphBreak(reason, code.co_filename, code.co_firstlineno)] = None

    def _backend(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def enter(record: GraphRecord) -> None:
            record.function = f"{self._thread.name}, from {record.function}"
            self.record.graphs.append(record)
            RECORDS.append(record)

        functions, number = self._functions, len(self._functions)
        finish = functools.partial(counts.function_for_any_count, module) if self._is_counting else function_of
        functions.append(compile_captured(module, examples, self.options, finish, find_root=self._model, enter=enter))
        return lambda *args: functions[number](*args)
