"""The schedule and the LLVM IR as text, for the stage dump."""

from collections import defaultdict

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.schedule.launches import Schedule
from fxlower.ir import Value


def format_schedule(schedule: Schedule) -> str:
    """A line for each launch: what it writes, its kernel, what it reads, and the ops that are fused in it."""
    names: dict[Value, str] = defaultdict(lambda: f"%{len(names)}")
    lines = []
    for launch in schedule.launches:
        written, read = (
            ", ".join(f"{names[value]}:{value.type}" for value in each) for each in (launch.written, launch.read)
        )
        fused = " ".join(node.op.name for node in launch.nodes) or "copy"
        lines.append(f"{written and f'{written} = '}{launch.kernel.symbol[:-24]}({read})  # {fused}")
    return "\n".join([*lines, "return " + ", ".join(names[value] for value in schedule.outputs), ""])


def format_llvm(schedule: Schedule, isa: Isa) -> str:
    """LLVM's text of one module for each distinct routine, before optimisation."""
    modules: dict[str, str] = {}
    pending: list[Routine] = [launch.kernel for launch in reversed(schedule.launches)]
    while pending:
        if (routine := pending.pop()).symbol not in modules:
            fn = routine.build(isa)
            modules[routine.symbol] = fn.module()
            pending += fn.callees.values()
    return "\n".join(f"; {symbol}\n{text}" for symbol, text in modules.items())
