"""Five kinds of shape bug that other compilers shipped."""

import pytest
import torch
from torch._prims.context import TorchRefsMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxlower
from tests.support import Compiled, assert_like_eager, fx_graph

aten, prims = torch.ops.aten, torch.ops.prims


@pytest.fixture
def lower(executor):
    def lower(graph, *types):
        graph = graph if isinstance(graph, torch.fx.GraphModule) else fx_graph(graph)
        return fxlower.lower(graph, *types, executor=executor, fallback=False)

    return lower


def types(program):
    return [str(each) for each in program.output_types]


def assert_runs(program, fn, *args):
    want = fn(*args)
    torch.testing.assert_close(program(*args), want if isinstance(want, tuple) else (want,))


def declared_squeeze():
    graph = fx_graph(lambda x: (prims.squeeze.default(x, [2]), aten.neg.default(x)))
    graph.graph.find_nodes(op="call_function", target=prims.squeeze.default)[0].meta["val"] = torch.empty(1, 384)
    return graph


class TestADecompositionKeepsTheDeclaredType:
    def test_the_fact_reaches_every_use_of_the_size(self, lower):
        program = lower(declared_squeeze(), "f32[?,384,1]")
        assert types(program) == ["f32[1,384]", "f32[1,384,1]"]
        assert_runs(program, lambda x: (x.squeeze(2), -x), torch.randn(1, 384, 1))

    def test_the_cast_shows_before_refinement_only(self, lower, tmp_path, monkeypatch):
        monkeypatch.setenv("FXLOWER_DUMP", str(tmp_path))
        lower(declared_squeeze(), "f32[?,384,1]")
        (before,), (after,) = tmp_path.glob("*/*-interpret.txt"), tmp_path.glob("*/*-refine.txt")
        assert "f32[1,384] = tensor_static_info_cast" in before.read_text()
        assert "tensor_static_info_cast" not in after.read_text()

    def test_two_rows_fail_the_check(self, lower):
        with pytest.raises(RuntimeError, match=r"input 'x' must be f32\[1,384,1\].* but is f32\[2,384,1\]"):
            lower(declared_squeeze(), "f32[?,384,1]")(torch.randn(2, 384, 1))

    def test_a_contradiction_names_the_node(self, lower):
        with pytest.raises(RuntimeError, match=r"node 'squeeze\w*' \(prims.squeeze.default\).*3 == 1 cannot hold"):
            lower(declared_squeeze(), "f32[3,384,1]")

    @pytest.mark.parametrize(
        ("fn", "result"),
        [
            (lambda x: prims.squeeze.default(x, [0, 2]), "f32[n,4]"),
            (lambda x: prims.squeeze.default(x, []), "f32[1,n,1,4]"),
            (lambda x: aten.squeeze.dim(x, -2), "f32[1,n,4]"),
            (lambda x: aten.squeeze.dims(x, [-4, -1, 2]), "f32[n,4]"),
            (lambda x: aten.squeeze.dims(x, []), "f32[1,n,1,4]"),
            (lambda x: aten.squeeze.default(x), "f32[n,4]"),
        ],
    )
    def test_axes(self, lower, fn, result):
        program = lower(fn, "f32[1,n,1,4]")
        assert types(program) == [result]
        assert_runs(program, fn, torch.randn(1, 3, 1, 4))

    def test_prims_requires_a_symbolic_axis_to_be_one(self, lower):
        program = lower(lambda x: prims.squeeze.default(x, [0]), "f32[n,4]")
        assert_runs(program, lambda x: x[0], torch.randn(1, 4))
        with pytest.raises(RuntimeError, match=r"must be f32\[1,4\]"):
            program(torch.randn(2, 4))

    def test_aten_keeps_a_symbolic_axis_and_refuses_the_call_that_would_drop_it(self, lower):
        program = lower(lambda x: aten.squeeze.dim(x, 0), "f32[n,4]")
        assert_runs(program, lambda x: x, torch.randn(2, 4))
        with pytest.raises(RuntimeError, match="n != 1"):
            program(torch.randn(1, 4))

    def test_prims_rejects_an_axis_that_is_not_one(self, lower):
        with pytest.raises(RuntimeError, match="squeeze"):
            lower(lambda x: prims.squeeze.default(x, [1]), "f32[1,4]")

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_prims_squeeze_under_dynamo(self, executor, dynamic):
        compiled = assert_like_eager(
            lambda x: prims.squeeze(x, [2]) * 2, torch.randn(3, 5, 1), executor=executor, dynamic=dynamic
        )
        with pytest.raises(RuntimeError, match=r"(?i)squeeze"):
            compiled(torch.randn(3, 5, 2))

    def test_a_graph_of_prims(self, lower):
        def fn(x, y):
            return torch.softmax(x.squeeze(2) + y, -1).sum(0).unsqueeze(0).transpose(0, 1)

        args = torch.randn(2, 3, 1), torch.randn(3)
        with TorchRefsMode():
            graph = make_fx(fn)(*args)
        assert prims.squeeze.default in {node.target for node in graph.graph.nodes}
        assert_runs(lower(graph, "f32[?,3,1]", "f32[3]"), fn, *args)


class TestAFoldedConstantHasTheInferredType:
    @pytest.mark.parametrize(
        ("shape", "fn", "result"),
        [
            ((2, 3), lambda c: aten.squeeze.dim(c, 0), "f32[2,3]"),
            ((1,), aten.squeeze.default, "f32[]"),
            ((1, 1, 1, 1, 1), aten.squeeze.default, "f32[]"),
            ((4, 2), lambda c: aten.slice.Tensor(c, 0, 2, 2), "f32[0,2]"),
            ((4, 2), lambda c: aten.slice.Tensor(c, 0, 0, 0), "f32[0,2]"),
            ((4, 2), lambda c: aten.narrow.default(c, 0, 1, 0), "f32[0,2]"),
            ((4, 2), lambda c: aten.narrow.default(c, 0, -1, 1), "f32[1,2]"),
        ],
    )
    def test_folds(self, lower, shape, fn, result):
        def build(x):
            return fn(aten.new_full.default(x, shape, 1.5))

        program = lower(build, "f32[?]")
        assert types(program) == [result]
        assert_runs(program, build, torch.ones(2))

    def test_a_literal_folds_to_one_constant(self, lower):
        program = lower(make_fx(lambda x: torch.tensor([[[2.0]]]).squeeze() * 3)(torch.ones(1)), "f32[1]")
        assert str(program).splitlines()[1:] == ["  %0: f32[] = constant(array=6.0)", "  return %0"]

    def test_a_huge_broadcast_is_not_folded(self, lower):
        program = lower(lambda x: aten.new_ones.default(x, [100_000, 100_000]), "f32[?]")
        assert "f32[100000,100000] = broadcast" in str(program)


class TestAReshapeOfUnrankedDataHasARank:
    def test_by_a_shape_tensor(self, lower):
        program = lower(lambda x, shape: aten._reshape_from_tensor.default(x, shape), "f32[*]", "i64[3]")
        assert types(program) == ["f32[?,?,?]"]
        for given, shape in [((24,), (2, 3, 4)), ((2, 2, 6), (4, -1, 2)), ((), (1, 1, -1)), ((5, 0), (0, 7, 0))]:
            assert_runs(program, lambda x, s: x.reshape(s.tolist()), torch.randn(given), torch.tensor(shape))

    @pytest.mark.parametrize("shape", [(2, 3, 5), (-1, -1, 2), (5, -1, 1), (0, -1, 2), (-2, -3, 4)])
    def test_shapes_that_eager_refuses(self, lower, shape):
        program = lower(lambda x, shape: aten._reshape_from_tensor.default(x, shape), "f32[*]", "i64[3]")
        with pytest.raises(RuntimeError):
            program(torch.randn(24), torch.tensor(shape))

    def test_known_entries_stay_known(self, lower):
        def fn(x, rows):
            return aten._reshape_from_tensor.default(x, aten.cat.default([rows, aten.new_full.default(rows, [2], 2)]))

        program = lower(fn, "f32[*]", "i64[1]")
        assert types(program) == ["f32[?,2,2]"]
        assert_runs(program, fn, torch.randn(2, 6), torch.tensor([-1]))

    def test_one_program_runs_any_rank(self, lower):
        program = lower(lambda x: aten.neg.default(aten.view.default(x, [-1, 4])), "f32[*]")
        assert types(program) == ["f32[?,4]"]
        for shape in [(8,), (2, 2), (2, 3, 2, 1), (0, 3)]:
            assert_runs(program, lambda x: -x.view(-1, 4), torch.randn(shape))
        with pytest.raises(RuntimeError, match="invalid for input"):
            program(torch.randn(7))

    @pytest.mark.parametrize("fn", [lambda x: aten.neg.default(x), lambda x: aten.sum.dim_IntList(x, [0]), lambda x: x])
    def test_any_other_use_is_an_error(self, lower, fn):
        with pytest.raises(RuntimeError, match="rank is unknown"):
            lower(fn, "f32[*]")

    def test_tolist_under_dynamo(self, executor):
        def fn(x, shape):
            return x.reshape(shape.tolist()) + 1

        compiled = Compiled(fn, executor)
        for size, shape in [(12, (3, 4)), (12, (1, 12)), (0, (0, 5)), (0, (3, 0))]:
            assert_like_eager(fn, torch.randn(size), torch.tensor(shape), compiled=compiled)
        with pytest.raises(RuntimeError):
            compiled(torch.randn(12), torch.tensor([5, 5]))


class TestUnflattenBesideZeroSizes:
    @pytest.mark.parametrize(
        ("declared", "given", "axis", "sizes", "result"),
        [
            ("f32[4,0]", (4, 0), 0, (2, 2), "f32[2,2,0]"),
            ("f32[4,0]", (4, 0), 0, (2, -1), "f32[2,2,0]"),
            ("f32[0,6]", (0, 6), -1, (-1, 2), "f32[0,3,2]"),
            ("f32[3,0]", (3, 0), 1, (2, -1), "f32[3,2,0]"),
            ("f32[3,0]", (3, 0), 1, (0, 5), "f32[3,0,5]"),
            ("f32[n,m]", (6, 0), 0, (-1, 3), "f32[n//3,3,m]"),
            ("f32[n,m]", (0, 2), 0, (-1, 3), "f32[n//3,3,m]"),
            ("f32[n,m]", (6, 2), -2, (2, 3), "f32[2,3,m]"),
        ],
    )
    def test_splits(self, lower, declared, given, axis, sizes, result):
        program = lower(lambda x: aten.unflatten.int(x, axis, sizes), declared)
        assert types(program) == [result]
        assert_runs(program, lambda x: x.unflatten(axis, sizes), torch.randn(given))

    @pytest.mark.parametrize("declared", ["f32[4,0]", "f32[n,m]"])
    @pytest.mark.parametrize("sizes", [(3, 2), (3, -1), (0, -1), (-1, -1)])
    def test_sizes_that_do_not_multiply_up(self, lower, declared, sizes):
        with pytest.raises(RuntimeError):
            torch.zeros(4, 0).unflatten(0, sizes)
        with pytest.raises(RuntimeError):
            lower(lambda x: aten.unflatten.int(x, 0, sizes), declared)(torch.zeros(4, 0))


class TestAReshapeMovesOnlyWithItsGuards:
    """The guards have their minimal cases with the other rules' tests."""

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_no_view_is_left_between_two_layers(self, executor, dynamic):
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.SiLU(), torch.nn.Linear(8, 4)).requires_grad_(False)
        names = assert_like_eager(net, torch.randn(2, 3, 4), executor=executor, dynamic=dynamic).op_names
        first, second = (at for at, name in enumerate(names) if name == "matmul")
        assert "reshape" not in names[first:second]

    @pytest.mark.parametrize(
        ("fn", "other"),
        [
            (lambda x, y: (x.view(4, 4) + y.t()).view(16), (4, 4)),
            (lambda x, y: (x.view(4, 4) + y).view(2, 8), (4, 1)),
            (lambda x, y: (x.view(2, 8).view(4, 4) * y.view(4, 4)).view(2, 8), (8, 2)),
            (lambda x, y: (x.view(16, 1) - y.view(1, 16)).view(256), (16,)),
        ],
    )
    def test_near_misses_keep_eagers_values(self, executor, fn, other):
        assert_like_eager(fn, torch.randn(16), torch.randn(other), executor=executor)
