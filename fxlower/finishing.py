"""Makes a function of a compiled graph. Diagnostics take part only if the options ask for them."""

from fxlower.pipeline.compilation import Compiled
from fxlower.runtime.function import Function


def function_of(compiled: Compiled) -> Function:
    if not compiled.options.verify:
        return compiled.function()
    from fxlower.diagnostics.verify import verified

    return verified(compiled)
