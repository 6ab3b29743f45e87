"""`verify=True`: compares each call of a compiled graph with eager."""

from fxlower.adapter.compiled import Compiled
from fxlower.runtime.function import Function


def function_of(compiled: Compiled) -> Function:
    """The graph as a function, which checks itself if its options ask for that."""
    if not compiled.options.verify:
        return compiled.function()
    from fxlower.verification.verify import verified

    return verified(compiled)
