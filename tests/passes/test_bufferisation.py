"""Generated graphs of writes through views, spelled as functionalization does, against their pure evaluation."""

import random

import numpy as np
import pytest
import torch

from fxlower import ops
from fxlower.adapter.layouts import reading_strides
from fxlower.adapter.tensors import load_on_tensors
from fxlower.executors.choice import executor_named
from fxlower.ir import Builder, DType, TensorType, dims
from fxlower.ir.interface import Argument, Caller, Interface
from fxlower.ops import Tensor
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.planning.plans import plan_function
from fxlower.runtime.artifact import Result, WriteBack

SHAPE = 4, 6, 18
LAYOUTS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "with gaps": lambda x: x.repeat_interleave(2, 2)[..., ::2],
}


class Generated:
    """It takes two tensors that it writes, and three indices. Every number is a small whole one."""

    def __init__(self, seed):
        self.rng, self.builder = random.Random(seed), Builder()
        self.shape = (self.builder.sizes.declare("n"), *SHAPE[1:]) if seed % 2 else SHAPE
        self.builder.sizes.require(self.shape[0], ">=", SHAPE[0], "too small")
        self.layouts = self.rng.choices(list(LAYOUTS), [3, 1, 1], k=2)
        self.arguments = []
        self.bases = [self._input(name, each) for name, each in zip("ab", self.layouts, strict=True)]
        self.arguments.append(Argument("indices", TensorType(DType.I64, (3,))))
        self.indices = Tensor(self.builder, self.builder.input(self.arguments[-1].type))
        self.bases.append(self.bases[0] * 2)
        self.seen = list(self.bases)
        for _ in range(self.rng.randint(1, 7)):
            self.rng.choices([self._write, self._read, self._check, self._fall_back, self._loop], [6, 2, 2, 1, 1])[0]()
        returned = self.rng.sample(self.seen + self.bases, self.rng.randint(0, 3))
        self.graph = self.builder.finish(each.value for each in (*self.bases[:2], *returned))
        results = [Result("tensor", at) for at in range(2, len(self.graph.outputs))]
        self.interface = Interface(self.arguments, Caller.DYNAMO, results, [WriteBack(0, 0), WriteBack(1, 1)])

    def _input(self, name, layout):
        order = (2, 0, 1) if layout == "permuted" else None
        self.arguments.append(Argument(name, TensorType(DType.F32, self.shape), memory_order=order))
        stored = TensorType(DType.F32, tuple(self.shape[axis] for axis in order or range(3)))
        x = Tensor(self.builder, self.builder.input(stored, name))
        return x.transpose((1, 2, 0)) if order else x

    def _view(self, x):
        """And the function that gives `x` a new value of the view."""
        kind, axis = self.rng.choice(["slice", "slice", "transpose", "merge"]), self.rng.randrange(x.rank)
        if kind == "transpose":
            return x.swap_axes(0, axis), lambda new: new.swap_axes(0, axis)
        if kind == "merge":
            shape = *x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]
            return x.reshape(shape), lambda new: new.reshape(x.shape)
        least = int(x.sizes.range(x.shape[axis]).low)
        start, step = self.rng.randrange(least), self.rng.choice([1, 1, 2])
        size = self.rng.randint(1, -(-(least - start) // step))
        return x.slice(axis, start, size, step), lambda new: x.with_slice(new, axis, start, step)

    def _views(self, x):
        inverses = []
        for _ in range(self.rng.randint(0, 3)):
            x, inverse = self._view(x)
            inverses.append(inverse)
        return x, inverses[::-1]

    def _values(self, shape):
        if fitting := [each for each in self.seen if each.shape == shape and self.rng.random() < 0.7]:
            return self.rng.choice(fitting)
        numbers = ops.iota(self.builder, dims.product(shape)).reshape(shape).map("rem", 5).cast(DType.F32)
        return numbers + self._number()

    def _number(self):
        x = self.rng.choice(self.seen + self.bases)
        return x.reduce("max", range(x.rank)).reshape(()).map("rem", 7)

    def _write(self):
        number = self.rng.randrange(len(self.bases))
        x, inverses = self._views(self.bases[number])
        self.seen.append(x)
        kind, axis = self.rng.choice(["replace", "add", "fill", "in step", "reversed"]), self.rng.randrange(x.rank)
        if kind in ("replace", "add"):
            indices = self.indices.reshape(3 if at == axis else 1 for at in range(x.rank))
            x = x.scatter(axis, indices, self._values(x.type.with_dim(axis, 3).shape), kind)
        elif kind == "reversed":
            x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1) + 1
        else:
            x = self._values(x.shape) + (x if kind == "in step" else 0)
        self.seen.append(x)
        for inverse in inverses:
            x = inverse(x)
        if self.rng.random() < 0.9:
            self.bases[number] = x

    def _read(self):
        self.seen.append(self._views(self.rng.choice(self.bases))[0] * self.rng.choice([1, 2]))

    def _check(self):
        first = self.indices.slice(0, self.rng.randrange(3), 1).cast(DType.F32)
        ((first + self._number() * self.rng.choice([0, 1])) < 50).check(IndexError, "too large")

    def _loop(self):
        """It carries two tensors, which trade places in some loops, and reads a third."""
        swaps, checks, axis = self.rng.random() < 0.5, self.rng.random() < 0.3, self.rng.randrange(3)

        def step(number, a, b, fixed, indices):
            row = a.take(axis, number).unsqueeze(axis) + fixed.take(axis, number + 1).unsqueeze(axis)
            if checks:
                (indices.take(0, number) < 50).check(IndexError, "too large")
            new = a.scatter(axis, (number + 1).reshape((1, 1, 1)), row), (b + a).map("rem", 13)
            return new[::-1] if swaps else new

        first, second, fixed = self.rng.choices(self.bases, k=3)
        count = self.rng.choice([0, 1, 3, self.shape[0] - 2])
        self.seen += (results := ops.repeat(count, [first, second], [fixed, self.indices], step))
        self.bases[self.rng.randrange(len(self.bases))] = results[0]

    def _fall_back(self):
        def call(operands, integers):
            if operands[1][0] < -50:
                raise ValueError("too small")
            return [operands[0] + 1]

        x = self.rng.choice(self.seen + self.bases)
        self.seen.append(x.apply(ops.TorchCall((x.type,), "call", call, reason="a test"), self.indices))

    def evaluate(self, arrays):
        arrays = [
            x.transpose(each.memory_order or range(x.ndim)) for x, each in zip(arrays, self.arguments, strict=True)
        ]
        return [torch.tensor(each.copy()) for each in self._results(self.graph, arrays)]

    def _results(self, graph, arrays):
        values, sizes = dict(zip(graph.inputs, arrays, strict=True)), {"n": SHAPE[0]}
        for node in graph.nodes:
            operands = [values[each] for each in node.inputs]
            if isinstance(node.op, ops.Loop):
                results, others = operands[: len(node.outputs)], operands[len(node.outputs) :]
                for _ in range(dims.evaluate(node.op.count, sizes)):
                    results = self._results(node.op.body, results + others)
            else:
                is_call = isinstance(node.op, ops.TorchCall)
                results = node.op.function(operands, ()) if is_call else ops.evaluate(node, operands, sizes)
            values.update(zip(node.outputs, results, strict=True))
        return [values[each] for each in graph.outputs]

    def compile(self, executor):
        layouts = tuple((at, (None, None, 2)) for at, each in enumerate(self.layouts) if each == "with gaps")
        graph, spanned = reading_strides(self.graph, self.interface, layouts)
        graph = run_stages(graph, Settings(executor))
        return load_on_tensors(*plan_function(graph, self.interface, executor, spanned=spanned))


def check(seed, executor):
    """Returns how many calls failed."""
    generated, failures = Generated(seed), 0
    function = generated.compile(executor_named(executor))
    for indices in ([0, 2, 2], [99, 1, 0], [1, 99, 99], [-99, 0, 1]):
        before = [torch.arange(432.0).view(SHAPE) * step % 11 for step in (3, 5)]
        args = [
            *(LAYOUTS[each](x.clone()) for each, x in zip(generated.layouts, before, strict=True)),
            torch.tensor(indices),
        ]
        try:
            expected = generated.evaluate([np.array(x.tolist(), x.numpy().dtype) for x in args])
        except (IndexError, ValueError) as error:
            failures, expected = failures + 1, before
            with pytest.raises(type(error)):
                function(args)
            results = []
        else:
            results = function(args)
        torch.testing.assert_close([*args[:2], *results], expected, rtol=0, atol=0, msg=f"seed {seed}: {{}}".format)
    return failures


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_a_call_makes_all_its_writes_or_none(first, executor):
    assert sum(check(seed, executor) for seed in range(first, first + 20)) > 5
