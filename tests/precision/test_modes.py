"""The `precision` and `keep_exact` options."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import fxlower
from benchmarks import workloads
from benchmarks.measure import rms_error
from benchmarks.suites.precision import divergence
from fxlower.ops.quantized import DEEPEST_SUM
from tests.support import EXECUTORS, Compiled

ERRORS = {"bfloat16": (1e-3, 6e-3), "int8": (5e-3, 2e-2), "int4": (3e-2, 0.11)}
"""For a layer or two of random weights. Less would mean that nothing was narrowed."""
every_precision = pytest.mark.parametrize("precision", ERRORS)
FASTEST = EXECUTORS[-1]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def mlp(depth=100):
    return nn.Sequential(nn.LayerNorm(depth), nn.Linear(depth, 260), nn.GELU(), nn.Linear(260, 40))


def assert_narrowed(precision, result, exact):
    least, most = ERRORS[precision]
    assert result.dtype == exact.dtype
    assert least < rms_error(result, exact) < most


@every_precision
def test_any_number_of_rows_with_one_graph(precision, executor):
    model = mlp()
    compiled = Compiled(model, executor, dynamic=True, precision=precision)
    for rows in (70, 2, 5):
        x = torch.randn(rows, 100)
        assert_narrowed(precision, compiled(x), model(x))
    assert len(compiled.graphs) == 1
    assert compiled(torch.randn(0, 100)).shape == (0, 40)


@every_precision
@pytest.mark.parametrize("form", ["inputs first", "a permuted input", "a slice of the weight", "autocast"])
def test_forms_of_a_linear_layer(precision, form):
    model, x = Conv1D(256, 65) if form == "inputs first" else nn.Linear(65, 512, bias=False), torch.randn(3, 7, 65)
    function = {
        "inputs first": model,
        "a permuted input": lambda x: model(x.transpose(0, 1)),
        "a slice of the weight": lambda x: F.linear(x, model.weight[256:]),
        "autocast": model,
    }[form]
    with torch.autocast("cpu", torch.float16, enabled=form == "autocast"):
        assert_narrowed(precision, Compiled(function, FASTEST, precision=precision)(x), function(x))


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint(precision, dtype):
    model, x = mlp().to(dtype), torch.randn(9, 100, dtype=dtype)
    assert_narrowed(precision, Compiled(model, FASTEST, precision=precision)(x), model(x))


@torch.no_grad()
def test_a_convolution_of_whole_blocks_takes_any_size():
    model = nn.Conv2d(64, 16, 3, padding=1)
    compiled = Compiled(model, FASTEST, precision="int8", verify=True, dynamic=True)
    for x in (torch.randn(2, 64, 9, 7), torch.randn(3, 64, 2, 21)):
        assert_narrowed("int8", compiled(x), model(x))


@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.01), ("int4", 0.03)])
@torch.no_grad()
def test_convolutions_are_narrowed(precision, bound, executor):
    layers = nn.Conv2d(3, 16, 5), nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, groups=2)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 21, 19)
    compiled = Compiled(model, executor, precision=precision, verify=True, dynamic=True)
    error = (compiled(x) - model(x)).norm() / model(x).norm()
    assert 1e-4 < error < bound
    program = fxlower.lower(
        torch.export.export(model, (x,)), executor=executor, precision=precision, keep_exact=["0", "1"]
    )
    torch.testing.assert_close(program.run(x), model(x))


def test_a_sum_that_would_overflow_32_bits():
    """A block that is one large element rotates to equal ones, so every product is the largest that there can be."""
    model, x = nn.Linear(DEEPEST_SUM + 64 * 40, 16, bias=False), torch.zeros(2, DEEPEST_SUM + 64 * 40)
    model.weight.zero_()[:, ::64] = x[:, ::64] = 1
    torch.testing.assert_close(Compiled(model, FASTEST, precision="int8")(x), model(x))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_row_does_not_depend_on_the_others(precision):
    model, x = mlp()[1:], torch.randn(40, 100)
    program = fxlower.lower(
        torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]), precision=precision
    )
    (alone,) = program(x[:1])
    for count in (3, 40):
        assert torch.equal(program(torch.cat([x[:1], 1e6 * x[1:count]]))[0][:1], alone)


@every_precision
def test_rows_of_nan_infinity_and_zero(precision, executor):
    model, x = nn.Linear(130, 256), torch.randn(6, 130)
    x[0, 129], x[1, 0], x[2, 64], x[3], x[4] = torch.nan, torch.inf, -torch.inf, 0, 1e-42
    result = Compiled(model, executor, precision=precision)(x)
    assert result[0].isnan().all()
    assert not result[1:3].isfinite().any()
    assert torch.equal(result[3:5], model.bias.expand(2, -1))
    assert_narrowed(precision, result[5], model(x)[5])


@every_precision
def test_small_layers_and_float64_stay_exact(precision):
    for model in (nn.Linear(63, 300), nn.Linear(300, 15), nn.Linear(64, 256).double()):
        x = torch.randn(4, model.in_features, dtype=model.weight.dtype)
        torch.testing.assert_close(Compiled(model, precision=precision)(x), model(x))


class Speech(nn.Module):
    """Applies a filter bank as torchaudio does, and then a layer."""

    def __init__(self, is_parameter):
        super().__init__()
        bank = (1 - (torch.arange(201)[:, None] - torch.linspace(2, 198, 80)).abs() / 3).relu()
        self.bank, self.layer = nn.Parameter(bank) if is_parameter else nn.Buffer(bank), nn.Linear(80, 256)

    def forward(self, power):
        return self.layer((power @ self.bank).clamp(min=1e-10).log10())


@pytest.mark.parametrize(("is_parameter", "reason"), [(False, "neither a parameter"), (True, "logarithm")])
def test_a_filter_bank_stays_exact_and_explain_says_why(is_parameter, reason):
    model, power = Speech(is_parameter), torch.rand(50, 201) * torch.logspace(2, -3, 201)
    assert_narrowed("int8", Compiled(model, FASTEST, precision="int8")(power), model(power))
    assert re.search(f"bank.*{reason}", str(fxlower.explain(model, precision="int8")(power)))


@pytest.mark.parametrize("added", [50 * torch.randn(64), 200 * torch.eye(64)[3]], ids=["a bias", "a large channel"])
def test_bfloat16_attention_withstands_what_all_keys_share(added):
    q, k, v = torch.randn(3, 1, 4, 128, 64)
    k = k + added
    compiled = Compiled(F.scaled_dot_product_attention, FASTEST, precision="bfloat16")
    assert rms_error(compiled(q, k, v), F.scaled_dot_product_attention(q, k, v)) < ERRORS["bfloat16"][1]


@pytest.mark.parametrize("construct", ["cond", "while_loop"])
def test_a_layer_in_a_branch_or_a_loop_is_narrowed(construct, executor):
    layer, x = nn.Linear(256, 256), torch.rand(4, 256)

    def gated(x):
        if construct == "cond":
            return torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: x * 2, (x,))
        return torch.while_loop(lambda n, x: n < 1, lambda n, x: (n + 1, layer(x)), (torch.tensor(0), x))[1]

    assert_narrowed("int8", Compiled(gated, executor, precision="int8")(x), layer(x))


def test_a_changed_weight_is_seen():
    model, x = nn.Linear(64, 256), torch.randn(4, 64)
    compiled = Compiled(model, FASTEST, precision="int8")
    compiled(x)
    model.weight[3] *= -40
    assert_narrowed("int8", compiled(x), model(x))


def test_training_stays_exact_with_a_warning():
    model, x = mlp(), torch.randn(4, 100)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="stays exact"):
            result = Compiled(model, precision="int8")(x)
        for each in (result, twin(x)):
            each.square().sum().backward()
    torch.testing.assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])


class Stage(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.linear, self.breaks = nn.Linear(64, 32), breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return self.linear(x)


class Head(nn.Linear):
    def forward(self, x):
        """After a graph break, Dynamo does not compile torch's own modules by themselves."""
        return F.linear(x, self.weight)


class Branches(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.stages, self.head = nn.ModuleList(Stage(breaks) for _ in range(2)), Head(64, 32)

    def forward(self, x):
        return [*[stage(x) for stage in self.stages], self.head(x)]


@pytest.mark.parametrize("route", ["wrapped", "in place", "graph breaks", "a function", "lower"])
@pytest.mark.parametrize(
    ("patterns", "exact"),
    [(["head"], [False, False, True]), (["stages.1"], [False, True, False]), (["*.linear"], [True, True, False])],
)
def test_keep_exact(route, patterns, exact):
    model, x = Branches(breaks=route == "graph breaks"), torch.randn(4, 64)
    wanted, options = model(x), {"precision": "int8", "keep_exact": patterns}
    if route == "lower":
        compiled = fxlower.lower(torch.export.export(model, (x,)), **options)
    elif route == "in place":
        (compiled := model).compile(backend="fxlower", options=options)
    else:
        compiled = Compiled(
            (lambda x: model(x)) if route == "a function" else model, FASTEST, fullgraph=False, **options
        )
    assert [rms_error(*pair) < 1e-5 for pair in zip(compiled(x), wanted, strict=True)] == exact


def test_a_pattern_that_matches_nothing_is_an_error():
    model, x, options = Branches(), torch.randn(4, 64), {"precision": "int8", "keep_exact": ["head", "linear"]}
    with pytest.raises(Exception, match=r"'linear' matches no module.*stages\.0\.linear"):
        Compiled(model, **options)(x)
    with pytest.raises(ValueError, match="'linear' matches no module"):
        fxlower.lower(torch.export.export(model, (x,)), **options)


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"precision": torch.int8}, {"keep_exact": "head"}], ids=str)
def test_bad_options(options):
    with pytest.raises(ValueError, match="is not valid: use"):
        fxlower.explain(mlp(), **options)


def test_a_real_encoder_keeps_to_its_error_budget():
    model, (ids, mask) = workloads.text_encoder(workloads.MINILM, 1, 128)
    assert 0.01 < rms_error(Compiled(model, FASTEST, precision="int8")(ids, mask), model(ids, mask)) < 0.04


def test_a_real_decoder_keeps_to_its_error_budget():
    """Its first layers, which take a tenth of the time to compile."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        workloads.SMOLLM2, num_hidden_layers=3, dtype=torch.float32
    )
    ids, _ = workloads.inputs.text(workloads.SMOLLM2, 1, 64)
    logits = Compiled(model, FASTEST, precision="int4")(ids, use_cache=False).logits
    assert 1e-3 < divergence(logits, model(ids).logits) < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_vocabulary_with_a_large_mean_and_flat_columns(dtype):
    layer, x = nn.Linear(64, 17000, bias=False).to(dtype), torch.randn(9, 64).to(dtype)
    layer.weight[:, :3] /= 500
    layer.weight[:, 3], x[:, :3] = 0, 500
    layer.weight[:, 8:40] += torch.tensor([2, -2] * 16)
    x[:, 9:40:2] = x[:, 8:40:2]  # The means cancel, so that the error is measured against what tells tokens apart.
    assert 1e-3 < rms_error(torch.compile(layer, backend="fxlower", options={"precision": "int8"})(x), layer(x)) < 0.02
