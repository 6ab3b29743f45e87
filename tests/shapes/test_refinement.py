import pytest
import torch
import torch._dynamo.testing
from torch import nn

import fxlower
from tests.support import Compiled, assert_like_eager, aten_graph, fx_graph

aten = torch.ops.aten


def output_types(fn, *types):
    return [str(each) for each in fxlower.lower(fx_graph(fn), *types, executor="numpy", fallback=False).output_types]


def test_sizes_are_expressions():
    def fn(x, y):
        return aten.cat.default([x, y]), aten.cat.default([x, x]), aten.slice.Tensor(x, 0, None, None, 2)

    assert output_types(fn, "f32[a]", "f32[b]") == ["f32[a+b]", "f32[2*a]", "f32[(a+1)//2]"]


def test_a_late_fact_reaches_earlier_values():
    def fn(x, y, z):
        return aten.cat.default([x, y], 1), aten.add.Tensor(x, y), aten.mm.default(y, z)

    assert output_types(fn, "f32[a,b]", "f32[?,?]", "f32[5,c]") == ["f32[a,10]", "f32[a,5]", "f32[a,c]"]


def test_shape_arithmetic_is_not_repeated_per_layer():
    def fn(x):
        for _ in range(5):
            x = x / (x.shape[0] * x.shape[1]) + torch.arange(x.shape[1])
        return x

    names = assert_like_eager(fn, torch.randn(3, 4), dynamic=True).op_names
    assert (names.count("dim_value"), names.count("iota")) == (1, 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.nonzero() * 2,
        lambda x: x[x > 0].exp().sum(),
        lambda x: x.masked_select(x > 0) * 3,
        lambda x: torch.zeros((x > 0).sum().item()) + x.sum().item(),
        lambda x: x.clamp(min=0).flatten()[: (x > 0).sum().item()] * 2,
    ],
)
def test_data_dependent_sizes_stay_compiled(fn, executor):
    compiled = Compiled(fn, executor)
    for shift in (0, 9, -9):
        assert_like_eager(fn, torch.randn(3, 4) + shift, compiled=compiled)
    assert len(compiled.graphs) == 1


def test_assertions_on_data_dependent_sizes_are_kept(executor):
    def fn(x):
        count = x.sum().item()
        torch._check(count >= 2)
        torch._check(count % 2 == 0)
        return torch.ones(count)

    compiled = assert_like_eager(fn, torch.tensor([1, 3]), executor=executor)
    for wrong in ([0, 0], [1, 2]):
        with pytest.raises(RuntimeError, match="assertion failed"):
            compiled(torch.tensor(wrong))
    assert_like_eager(fn, torch.tensor([5, 1]), compiled=compiled)


def test_no_guard_is_added(executor):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).requires_grad_(False)
    shapes = [(2, 4), (3, 9), (1, 7), (16, 160), (4, 4), (1, 8), (8, 2)]
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    reference, compiled = torch.compile(layer, backend=counter), None
    for shape in shapes:
        reference(torch.randn(*shape, 8))
    torch.compiler.reset()
    for shape in shapes:
        compiled = assert_like_eager(layer, torch.randn(*shape, 8), executor=executor, compiled=compiled)
    assert len(compiled.graphs) == counter.frame_count


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, power: int):
        self.calls += 1
        return (self.linear(x).relu_() ** power * self.calls).flatten(), x.shape[0] // 2


def test_an_exported_program_reads_and_writes_the_models_own_tensors(executor):
    model, rows = Counter(), 2 * torch.export.Dim("half")
    program = fxlower.lower(
        torch.export.export(model, (torch.randn(6, 4), 2), dynamic_shapes=({0: rows}, None)), executor=executor
    )
    model.linear.weight.data.add_(1)
    x = torch.randn(10, 4)
    torch.testing.assert_close(program(x, 2), (model.linear(x).relu().flatten() ** 2, 5))
    assert model.calls == 1
    with pytest.raises(RuntimeError, match=r"input 'x' must be .* but is f32\[7,4\]"):
        program(torch.randn(7, 4), 2)
    with pytest.raises(ValueError, match="'power' must be 2"):
        program(x, 3)


def test_types_rename_an_exported_programs_sizes():
    exported = torch.export.export(
        nn.Linear(4, 2), (torch.randn(3, 5, 4),), dynamic_shapes=([torch.export.Dim.DYNAMIC] * 2 + [None],)
    )
    program = fxlower.lower(exported, "f32[batch,length,4]", executor="numpy", fallback=False)
    assert str(program.output_types[0]) == "f32[batch,length,2]"
    assert program(torch.randn(1, 0, 4))[0].shape == (1, 0, 2)


def test_an_exported_program_is_held_to_its_traced_range():
    class Short(nn.Module):
        def forward(self, x):
            return x + 1 if 4 <= x.shape[0] <= 8 else x

    exported = torch.export.export(Short(), (torch.ones(5),), dynamic_shapes=([torch.export.Dim("n", min=4, max=8)],))
    program = fxlower.lower(exported, executor="numpy")
    assert program(torch.ones(8))[0].sum() == 16
    for length in (3, 9):
        with pytest.raises(RuntimeError, match="input 'x' is out of the traced range"):
            program(torch.ones(length))


def test_static_metadata_pins_symbols():
    graph = aten_graph(lambda x: x.sin(), torch.randn(2, 3), metadata=True)
    assert str(fxlower.lower(graph, "f32[n,m]", executor="numpy").output_types[0]) == "f32[2,3]"


def test_decompositions_and_fallbacks_need_no_metadata(executor):
    def fn(x):
        return aten.digamma.default(aten.hardswish.default(aten.abs.default(x))), aten.linalg_inv_ex.default(x)[0]

    with pytest.warns(fxlower.FallbackWarning, match="linalg_inv_ex"):
        program = fxlower.lower(fx_graph(fn), "f32[n,n]", executor=executor)
    assert [str(each) for each in program.output_types] == ["f32[n,n]"] * 2
    x = torch.randn(3, 3)
    torch.testing.assert_close(program(x), fn(x))


def test_ops_without_an_overload_and_python_operators_are_resolved():
    def fn(x):
        return aten.mul(torch.ops.prims.squeeze(x, [1]), 2) + 1

    program = fxlower.lower(fx_graph(fn), "f32[n,?]", executor="numpy", fallback=False)
    torch.testing.assert_close(program(torch.ones(3, 1)), (torch.full((3,), 3.0),))


def test_a_traced_modules_weights_are_read_in_place():
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)).requires_grad_(False)
    x = torch.randn(2, 3)
    program = fxlower.lower(aten_graph(net, x), "f32[n,3]", executor="numpy", fallback=False)
    net[0].bias.add_(1)
    torch.testing.assert_close(program(x), (net(x),))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.ones(2, 3), torch.ones(4)), RuntimeError, r"input 'y' must be f32\[n\] with n=2, but is f32\[4\]"),
        ((torch.ones(2, 4), torch.ones(2)), RuntimeError, r"input 'x' must be f32\[n,3\].* but is f32\[2,4\]"),
        ((torch.ones(3), torch.ones(3)), RuntimeError, r"input 'x' must be f32\[n,3\], but is f32\[3\]"),
        ((torch.ones(2, 3), None), TypeError, "input 'y' must be a tensor"),
        ((torch.ones(2, 3, device="meta"), torch.ones(2)), TypeError, "on the CPU"),
        ((torch.ones(2, 3),), TypeError, r"takes 2 input\(s\) \(x, y\), not 1"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(args, error, message):
    program = fxlower.lower(
        fx_graph(lambda x, y: aten.mv.default(aten.t.default(x), y)), "f32[n,3]", "f32[n]", executor="numpy"
    )
    with pytest.raises(error, match=message):
        program(*args)


@pytest.mark.parametrize(
    ("graph", "types", "error", "message"),
    [
        (nn.ReLU(), (), TypeError, "GraphModule or an ExportedProgram"),
        (fx_graph(lambda x: x.relu()), ("f32[2]",), ValueError, "aten-level"),
        (fx_graph(lambda x: aten.neg.default(x)), (), ValueError, "declares no type"),
        (fx_graph(lambda x: aten.neg.default(x)), ("f32[2]", "f32[2]"), ValueError, r"takes 1 tensor\(s\), but 2"),
        (fx_graph(lambda x: aten.mm.default(x, x)), ("f32[2,3]",), RuntimeError, "node 'mm.*cannot be multiplied"),
        (fx_graph(lambda x: aten.neg_.default(x)), ("f32[2]",), ValueError, "mutates"),
    ],
)
def test_a_graph_that_cannot_be_lowered_is_refused(graph, types, error, message):
    with pytest.raises(error, match=message):
        fxlower.lower(graph, *types, executor="numpy")


def test_a_weight_that_no_longer_fits_is_refused():
    model = nn.Linear(4, 2)
    program = fxlower.lower(torch.export.export(model, (torch.ones(3, 4),)), executor="numpy")
    model.weight.data = torch.ones(2, 1)
    with pytest.raises(RuntimeError, match=r"weight' must be f32\[2,4\], but is f32\[2,1\]"):
        program(torch.ones(3, 4))


class Calls(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x, y):
        return self.fn(x, y)


def exported(fn, x, y, shapes=None):
    return torch.export.export(Calls(fn), (x, y), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "condition",
    [lambda a, b: a % 2 == 0, lambda a, b: a > b, lambda a, b: (a == 3 * b) | (a > 2 * b), lambda a, b: a != 5],
)
def test_the_guards_of_a_trace_become_checks(condition):
    def fn(x, y):
        return x + 1 if condition(x.shape[0], y.shape[0]) else x - 1

    program = fxlower.lower(exported(fn, torch.ones(8), torch.ones(2), [[torch.export.Dim.AUTO]] * 2), executor="numpy")
    assert program(torch.ones(10), torch.ones(3))[0].sum() == 20
    with pytest.raises(RuntimeError, match="traced"):
        program(torch.ones(5), torch.ones(6))


def test_given_types_meet_the_exported_ones():
    def fn(x, y):
        return x.sum() / y.shape[0]

    static = fxlower.lower(exported(fn, torch.ones(4), torch.ones(4)), "f32[a]", "f32[b]", executor="numpy")
    shared = exported(fn, torch.ones(4), torch.ones(4), [[torch.export.Dim("n")]] * 2)
    for program in (static, fxlower.lower(shared, "f32[a]", "f32[b]", executor="numpy")):
        with pytest.raises(RuntimeError, match="input 'y' must be"):
            program(torch.ones(4), torch.ones(8))


def view_then_copy(x, y):
    view = x.view(-1)
    x.copy_(y)
    return view


@pytest.mark.parametrize(
    "graph",
    [
        lambda: aten_graph(view_then_copy, torch.ones(2), torch.ones(2)),
        lambda: aten_graph(lambda x, y: (x.copy_(y), y.copy_(x))[1], torch.ones(2), torch.ones(2)),
        lambda: fx_graph(lambda x, y: aten.add_(t := aten.neg.default(x), y) * t),
        lambda: fx_graph(lambda x, y: nn.functional.relu(t := x + y, inplace=True) * t),
    ],
)
def test_no_mutation_slips_through(graph):
    with pytest.raises(ValueError, match="mutates"):
        fxlower.lower(graph(), "f32[2]", "f32[2]", executor="numpy")


def test_an_in_place_op_keeps_its_operands_dtype():
    program = fxlower.lower(aten_graph(lambda x: (x + 1).lt_(2), torch.ones(2)), "f32[n]", executor="numpy")
    torch.testing.assert_close(program(torch.tensor([0.0, 3.0])), (torch.tensor([1.0, 0.0]),))


def test_a_mutated_input_may_not_alias_another():
    program = fxlower.lower(exported(lambda x, y: x.add_(1) * y, torch.ones(2), torch.ones(2)), executor="numpy")
    with pytest.raises(ValueError, match="cannot share memory"):
        program(x := torch.ones(2), x)


def test_a_traced_modules_buffers_are_read_in_place():
    norm, x = nn.BatchNorm1d(2).eval().requires_grad_(False), torch.randn(3, 2)
    program = fxlower.lower(aten_graph(norm, x), "f32[n,2]", executor="numpy")
    norm.running_mean.add_(5)
    torch.testing.assert_close(program(x), (norm(x),))


def test_an_exported_literal_is_folded():
    program = fxlower.lower(exported(lambda x, y: x + torch.tensor([1.0, 2.0]).exp(), torch.ones(2), torch.ones(2)))
    assert "exp" not in str(program)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_a_fallback_reads_a_view_of_an_input_with_any_strides():
    def fn(x, y):
        return torch.linalg.inv(x.reshape(2, 2, 2))

    program = fxlower.lower(exported(fn, torch.ones(4, 2), torch.ones(1)), executor="numpy", verify=True)
    x = torch.randn(2, 4).t()
    torch.testing.assert_close(program(x, torch.ones(1)), (fn(x, None),))


def test_the_size_of_a_slice_of_a_slice_stays_short():
    def fn(x):
        for _ in range(12):
            x = aten.slice.Tensor(x, 0, 1, -1)
        return x

    assert output_types(fn, "f32[n]") == ["f32[max(0,n-24)]"]


def test_every_slice_of_a_symbolic_axis():
    bounds = [None, -3, -1, 0, 2, 4]
    cuts = [slice(start, end, step) for start in bounds for end in bounds for step in (1, 2)]
    graph = fx_graph(lambda x: [aten.slice.Tensor(x, 0, cut.start, cut.stop, cut.step) for cut in cuts])
    program = fxlower.lower(graph, "i64[n]", executor="numpy")
    for x in map(torch.arange, range(9)):
        torch.testing.assert_close(program(x), tuple(x[cut] for cut in cuts))
