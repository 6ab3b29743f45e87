"""Every core op and microkernel on an emulated core."""

import pytest

from fxlower.executors.native.executor import NativeExecutor
from fxlower.executors.native.micro import arm
from fxlower.executors.numpy import NumpyExecutor
from fxlower.frontend.interpret.arrays import to_array
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.planning.plans import Planner
from fxlower.runtime.artifact import RunCode
from tests.arm import emulated, emulator
from tests.executors.graphs import assert_same
from tests.ops.test_every_op import SAMPLES, N, random_tensor
from tests.support import core_graph

FEATURES = {"cortex-a53": {"neon"}, "max": {"neon", "lse", "dotprod", "i8mm", "bf16"}}


def test_the_features_come_from_the_host():
    assert set(emulator.instruction_set().features) == FEATURES[emulator.CORE]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_core_op(name):
    graph = core_graph(*SAMPLES[name])
    arrays = [to_array(random_tensor(value.type)) for value in graph.inputs]
    definition, native = (
        Planner(each).plan(run_stages(graph, Settings(each, fuel=0)))
        for each in (NumpyExecutor(), NativeExecutor(emulator.instruction_set()))
    )
    assert {step.name for step in native.steps if isinstance(step, RunCode)} == {"fxlower::native"}
    expected = emulated.run_plan(definition, arrays, {"n": N})
    assert_same(emulator.run(emulated.run_plan, native, arrays, {"n": N}), expected)


@pytest.mark.parametrize(
    "name", [each.name for each in arm.MICROKERNELS if FEATURES[emulator.CORE].issuperset(each.features)]
)
def test_a_microkernel(name):
    emulated.check_microkernel(name)
    assert emulator.run(emulated.check_microkernel, name)
