"""The suites, with what each runs by default."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from benchmarks import operations, workloads
from benchmarks.peers import NARROW_PEERS, PEERS
from benchmarks.report import Table
from benchmarks.suites import (
    arm,
    cliffs,
    decode,
    decoders,
    embeddings,
    first_call,
    generate,
    inference,
    interrupted,
    jobs,
    load,
    long_context,
    memory,
    narrowed,
    peak_memory,
    precision,
    quality,
    recurrences,
    scaling,
    serve,
    serve_soak,
    soak,
    start,
    stream,
    threads,
    training,
    transcription,
    warm_up,
)


class Suite(NamedTuple):
    run: Callable[[list[str], list[str], int], list[Table]]
    contenders: list[str]
    workloads: list[str]
    accepts: Collection[str] = workloads.ALL


TEXT_MODELS = [name for name in workloads.ALL if name.startswith(("minilm", "bert", "distilgpt2"))]
TRANSFORMERS = ["minilm-8x128", "bert-1x128", "distilgpt2-1x64", "vit-base"]
PRECISIONS = ["fxlower", "fxlower+bfloat16", "fxlower+int8", "fxlower+int4"]
EXECUTORS = ["fxlower", "fxlower+onnx"]

SUITES = {
    "inference": Suite(inference.run, [*PEERS, "fxlower", "fxlower+onnx+freeze"], [*workloads.MAIN]),
    "held-out": Suite(inference.run, [*PEERS, "fxlower"], [*workloads.HELD_OUT]),
    "convolutional": Suite(inference.run, [*PEERS, "fxlower", "fxlower+freeze"], [*workloads.CONVOLUTIONAL]),
    "other-kinds": Suite(inference.run, ["eager", "inductor", "fxlower"], [*workloads.OTHER_KINDS]),
    "precision": Suite(
        precision.run, [*NARROW_PEERS, *PRECISIONS, "fxlower+int8+calibrated"], [*TRANSFORMERS, "resnet50"]
    ),
    "narrowed": Suite(narrowed.run, ["eager", "fxlower"], ["bert-1x128", "smollm2-1x1"]),
    "dynamic": Suite(inference.run, ["fxlower", "fxlower+dynamic"], [*workloads.MAIN]),
    "latency": Suite(inference.run, [*PEERS, "fxlower", "fxlower+lower"], ["minilm-1x16"]),
    "cliffs": Suite(cliffs.run, ["fxlower", "fxlower+dynamic"], [*operations.KINDS], operations.NAMES),
    "first-call": Suite(first_call.run, ["aot_eager", "fxlower", "fxlower+in-place"], ["bert-1x128", "vit-base"]),
    "warm-up": Suite(warm_up.run, ["fxlower"], ["smollm2"], ["smollm2", "smollm2-f32", "distilgpt2"]),
    "start": Suite(start.run, ["onnxruntime", "fxlower"], ["bert-1x128"]),
    "stream": Suite(stream.run, ["aot_eager", "fxlower"], ["minilm-1x16"], TEXT_MODELS),
    "scaling": Suite(scaling.run, ["fxlower"], [], ()),
    "training": Suite(training.run, ["eager", "fxlower"], ["minilm-8x128"]),
    "memory": Suite(memory.run, ["aot_eager", "fxlower"], ["bert-1x128"], TEXT_MODELS),
    "peak-memory": Suite(peak_memory.run, ["eager", "fxlower"], [*peak_memory.MODELS], peak_memory.MODELS),
    "generate": Suite(generate.run, ["eager", "inductor", "fxlower"], ["smollm2"], generate.MODELS),
    "serve": Suite(serve.run, PRECISIONS[2:], ["smollm2"], serve.MODELS),
    "quality": Suite(quality.run, ["fxlower+int8", "fxlower+int4"], ["smollm2"], serve.MODELS),
    "long-context": Suite(long_context.run, ["fxlower+int4"], ["smollm2"], serve.MODELS),
    "serve-soak": Suite(serve_soak.run, [], [], ()),
    "load": Suite(load.run, ["fxlower+int8"], ["smollm2"], serve.MODELS),
    "embeddings": Suite(embeddings.run, ["openvino", "fxlower+freeze"], [], ()),
    "transcription": Suite(transcription.run, ["fxlower+int8"], [], ()),
    "decoders": Suite(decoders.run, ["eager", "fxlower", "fxlower+int8"], [*decoders.MODELS], decoders.MODELS),
    "recurrences": Suite(
        recurrences.run, ["eager", "onnxruntime", "openvino", "fxlower"], [*recurrences.LAYERS], recurrences.LAYERS
    ),
    "decode": Suite(decode.run, PRECISIONS, ["smollm2"], ["smollm2", "smollm2-f32", "distilgpt2"]),
    "threads": Suite(threads.run, ["fxlower"], [*workloads.MAIN]),
    "interrupted": Suite(interrupted.run, ["eager", *EXECUTORS, "fxlower+onnx+freeze"], [], ()),
    "jobs": Suite(jobs.run, ["fxlower"], [*jobs.JOBS], jobs.JOBS),
    "arm": Suite(arm.run, [], [], ()),
    "soak": Suite(soak.run, EXECUTORS, [], ()),
}
