"""Every microkernel, and the choice among them."""

from dataclasses import replace

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.micro import arm, x86
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.ir import DType

MICROKERNELS = [*x86.MICROKERNELS, *arm.MICROKERNELS]
"""For each instruction set and dtype, the fastest first."""


def microkernels(isa: Isa, broadcast: DType) -> list[Microkernel]:
    fitting = (each for each in MICROKERNELS if each.broadcast is broadcast and each.runs_on(isa))
    return [each for each in fitting if not any(map(isa.has, each.slow_with))]


def widening(isa: Isa, broadcast: DType = DType.F32) -> Microkernel:
    """The one whose panels are f32. Every instruction set has one for each float of up to 32 bits."""
    if broadcast.is_integer:
        plain = widening(isa)
        return replace(plain, name=f"{broadcast}_{plain.name}", broadcast=broadcast)
    return next(each for each in microkernels(isa, broadcast) if each.packed is DType.F32)


def for_weights(isa: Isa, stored: DType) -> Microkernel:
    """The fastest whose panels can be made from prepacked weights of this dtype.

    U8 stands for weights that are stored with whichever sign the microkernel takes.
    """
    if stored.is_integer:
        fitting = (each for each in MICROKERNELS if each.accumulator is DType.I32 and each.runs_on(isa))
        return next(each for each in fitting if (stored, each.packed) != (DType.I8, DType.U8))
    return next((each for each in microkernels(isa, stored) if each.packed is stored), widening(isa))
