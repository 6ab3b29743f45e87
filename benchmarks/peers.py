"""What a user would try instead of fxlower. Each takes a workload and returns a function of its arguments."""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import platformdirs
import torch
import transformers

from benchmarks.workloads import Workload

Runner = Callable[..., torch.Tensor]
Exporter = Callable[[str, Workload], Path]

CACHE_VARIABLE = "FXLOWER_BENCHMARK_CACHE"


def kept_files() -> Path:
    folder = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("fxlower-benchmarks"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def exported_file(name: str, workload: Workload) -> Path:
    """The workload as `torch.onnx.export` writes it. Exporting is slow, so the file is kept."""
    folder = kept_files() / f"{name}-torch{torch.__version__}-transformers{transformers.__version__}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        torch.onnx.export(workload.model, workload.args, draft / "model.onnx", dynamo=True, verbose=False)
        draft.rename(folder)
    return folder / "model.onnx"


def file_for_any_length(name: str, workload: Workload) -> Path:
    """The first two axes of each input vary. The older exporter makes it, which keeps an LSTM as one op."""
    if not (path := kept_files() / f"{name}-any-length-torch{torch.__version__}.onnx").exists():
        axes = {f"x{at}": {0: "batch", 1: "length"} for at in range(len(workload.args))}
        model, draft = copy.deepcopy(workload.model), path.with_suffix(".draft")
        torch.onnx.export(model, workload.args, draft, dynamo=False, input_names=list(axes), dynamic_axes=axes)
        draft.rename(path)
    return path


def eager(name: str, workload: Workload) -> Runner:
    return workload.model


def inductor(name: str, workload: Workload) -> Runner:
    compiled = torch.compile(workload.model, backend="inductor")
    # Dynamo reads the global switch while it traces, so passing it as an option is not enough.
    with torch._inductor.config.patch(freezing=True):
        compiled(*workload.args)
    return compiled


def quantized_file(name: str, workload: Workload) -> Path:
    """With ONNX Runtime's dynamic int8, as its defaults have it."""
    from onnxruntime.quantization import quantize_dynamic

    source = exported_file(name, workload)
    if not (path := source.with_name("int8.onnx")).exists():
        quantize_dynamic(source, draft := source.with_name("draft.onnx"))
        draft.rename(path)
    return path


def calibrated_file(name: str, workload: Workload) -> Path:
    """With NNCF's int8. It is calibrated on the very input that is timed, which flatters its error."""
    import nncf
    import openvino as ov

    source = exported_file(name, workload)
    if not (path := source.with_name("nncf.xml")).exists():
        model, arrays = ov.Core().read_model(source), [each.numpy() for each in workload.args]
        sample = {port.any_name: array for port, array in zip(model.inputs, arrays, strict=True)}
        is_transformer = any(op.get_type_name() == "Softmax" for op in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        ov.save_model(nncf.quantize(model, nncf.Dataset([sample]), model_type=kind), path, compress_to_fp16=False)
    return path


def autocast(peer: Callable[[str, Workload], Runner], name: str, workload: Workload) -> Runner:
    in_bfloat16 = torch.autocast("cpu", torch.bfloat16)
    return in_bfloat16(in_bfloat16(peer)(name, workload))


def onnxruntime(name: str, workload: Workload, file: Exporter = exported_file) -> Runner:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(file(name, workload), options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def run(*args: torch.Tensor) -> torch.Tensor:
        feeds = {name: arg.numpy() for name, arg in zip(names, args, strict=True)}
        return torch.from_numpy(session.run(None, feeds)[0])

    return run


def openvino(name: str, workload: Workload, precision: str = "f32", file: Exporter = exported_file) -> Runner:
    sys.modules["openvino_telemetry"] = None  # Its import then fails, and OpenVINO uses a stub that sends nothing.
    import openvino as ov

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = ov.Core().compile_model(file(name, workload), "CPU", settings).create_infer_request()

    def run(*args: torch.Tensor) -> torch.Tensor:
        outputs = request.infer([arg.numpy() for arg in args], share_inputs=True, share_outputs=True)
        return torch.from_numpy(outputs[0])

    return run


PEERS = {peer.__name__: peer for peer in (eager, inductor, onnxruntime, openvino)}
NARROW_PEERS = {
    "eager+bfloat16": partial(autocast, eager),
    "inductor+bfloat16": partial(autocast, inductor),
    "openvino+bfloat16": partial(openvino, precision="bf16"),
    "openvino+int8": partial(openvino, file=calibrated_file),
    "onnxruntime+int8": partial(onnxruntime, file=quantized_file),
}
