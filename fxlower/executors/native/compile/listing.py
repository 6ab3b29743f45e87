"""The schedule and the LLVM IR as text, for the stage dump."""

from collections import defaultdict

from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.schedule.fusion import Schedule
from fxlower.ir import Value


def format_schedule(schedule: Schedule) -> str:
    """A line for each step: what it writes, its kernel, what it reads, and the ops that are fused in it."""
    names: dict[Value, str] = defaultdict(lambda: f"%{len(names)}")
    lines = []
    for step in schedule.steps:
        buffers = [f"{names[value]}:{value.type}" for value in step.buffers]
        written = "" if step.check else f"{buffers.pop(0)} = "
        fused = " ".join(node.op.name for node in step.nodes) or "copy"
        lines.append(f"{written}{step.kernel.symbol[:-24]}({', '.join(buffers)})  # {fused}")
    return "\n".join([*lines, "return " + ", ".join(names[value] for value in schedule.outputs), ""])


def format_llvm(schedule: Schedule, target: Target) -> str:
    """One module for each distinct routine, before optimisation."""
    routines: dict[Routine, None] = {}
    pending: list[Routine] = [step.kernel for step in reversed(schedule.steps)]
    while pending:
        routine = pending.pop()
        routines[routine] = None
        pending += routine.helpers(target)
    return "\n".join(f"; {routine.symbol}\n{routine.llvm_ir(target)}" for routine in routines)
