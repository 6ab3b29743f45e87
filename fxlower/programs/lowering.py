"""`fxlower.lower`: from a model, or from graphs that did not come from Dynamo, to a program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxlower.adapter.compiled import compile_graph
from fxlower.adapter.layers import matching_patterns, require_matches
from fxlower.frontend import Lowered, lower_typed, source_of
from fxlower.frontend.aten.random import DRAWS_IN_TORCH
from fxlower.frontend.capture.examples import Example, examples_of, private_copy, sources_from_examples
from fxlower.frontend.capture.sources import Source, share_state
from fxlower.options import Options
from fxlower.pipeline.cpython import unhindered
from fxlower.pipeline.progress import showing
from fxlower.programs.calibrating import calibrated
from fxlower.programs.checking import require_eagers_answers
from fxlower.programs.lowered import LoweredModule, Part, session_of
from fxlower.programs.program import Program
from fxlower.programs.seeding import with_generator
from fxlower.runtime.convention import DEFAULT_FUNCTION

Lowerable = GraphModule | ExportedProgram | Callable[..., Any]


def lower(
    graph: Lowerable | Mapping[str, Lowerable],
    *input_types: str,
    examples: Sequence[Any] | None = None,
    calibration: Sequence[Any] | None = None,
    tolerance: float = 1e-3,
    **options: object,
) -> Program:
    """Compile a model, or an aten-level graph, as a program. A dict of them gives a program of named functions.

    A model, or a method of one, needs `examples` of calls: each a tuple of arguments or a dict of named ones, and for a
    dict of functions a pair of a name and that. Sizes that differ among them may vary, and the program is compared with
    the model on them, to within the relative `tolerance`. A graph takes inputs of the given types, such as
    `"f32[batch,384]"`, or else of its own.
    With `calibration`, more such calls, each weight is rounded so as to cancel its error on them.
    """
    chosen, is_named = Options.parse(options), isinstance(graph, Mapping)
    functions = dict(graph) if isinstance(graph, Mapping) else {DEFAULT_FUNCTION: graph}
    if not functions or not all(isinstance(each, str) and each for each in functions):
        raise ValueError("a program needs at least one function, and each needs a name")
    if input_types and (is_named or examples is not None):
        raise TypeError("input types are for one graph, without examples")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(f"tolerance={tolerance!r} is not valid: use a number that is not negative")
    if calibration is not None and chosen.precision not in ("int8", "int4"):
        raise ValueError("calibration is for the precisions 'int8' and 'int4'")
    if calibration is not None and chosen.verify:
        raise ValueError("verify=True needs the exact weights, which calibration replaces: verify without calibration")
    calls, samples = (
        None if each is None else examples_of(each, functions, is_named=is_named) for each in (examples, calibration)
    )
    if calls is not None and (missing := [name for name in functions if all(each.function != name for each in calls)]):
        raise ValueError(f"there is no example of a call of {missing[0]!r}")
    if samples == []:
        raise ValueError("there is no example of a call to calibrate on")

    def lower_all() -> dict[str, Part]:
        if calls:
            sources = sources_from_examples(private_copy(functions), calls)
        else:
            sources = {name: source_of(each) for name, each in functions.items()}
        return _parts(sources, input_types, chosen, needs_generator=samples is not None)

    with showing("export" if calls else "decompose"):
        parts = unhindered(lower_all)
    if calls:
        _compare(parts, functions, calls, tolerance)
    parts = calibrated(parts, samples) if samples else parts
    return session_of(parts) if calls else LoweredModule(parts).on_the_models_state()


def _compare(
    parts: Mapping[str, Part], functions: Mapping[str, Any], examples: Sequence[Example], tolerance: float
) -> None:
    program = session_of({name: each.exact for name, each in parts.items()})
    draws_alone = any(each.compiled.lowered.interface.generator is not None for each in parts.values())
    with showing("compare with eager"):
        require_eagers_answers(program, private_copy(functions), examples, None if draws_alone else tolerance)


def _parts(
    sources: Mapping[str, Source], input_types: Sequence[str], options: Options, *, needs_generator: bool
) -> dict[str, Part]:
    def lowered(source: Source, has_generator: bool) -> Lowered:
        with showing("interpret"):
            return with_generator(lower_typed(source, input_types, has_generator))

    def part(source: Source, graph: Lowered) -> Part:
        own = dataclasses.replace(options, keep_exact=matching_patterns(options.keep_exact, graph))
        compiled = compile_graph(lambda: graph, own)
        draws = any(each.reason.endswith(DRAWS_IN_TORCH) for each in compiled.fallbacks)
        seeded = functools.cache(lambda: compile_graph(lambda: lowered(source, True), own))
        return Part(source, compiled, seeded if draws else None)

    share_state(list(sources.values()))
    graphs = {
        name: lowered(each, needs_generator or not (options.fallback or options.verify))
        for name, each in sources.items()
    }
    if not options.is_exact:
        require_matches(options.keep_exact, list(graphs.values()), None)
    return {name: part(sources[name], each) for name, each in graphs.items()}
