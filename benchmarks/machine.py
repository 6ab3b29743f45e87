"""What this machine can do at best: the limits that the timings are set against."""

import ctypes
import functools
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch
from llvmlite import binding, ir

from benchmarks.measure import seconds

CHAINS = 12  # Independent accumulators: enough to hide the latency of an FMA, few enough to stay in registers.
STEPS = 10_000_000
PEAK_TRIES = 200  # A few seconds: over less, a shared machine may never give every thread a whole core.


def describe() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {package.name: package.version for package in metadata.distributions()}
    packages = ("fxlower", "torch", "onnxruntime", "openvino", "transformers")
    return {
        "cpu": f"{model[1] if model else platform.processor()} ({binding.get_host_cpu_name()})",
        "threads": torch.get_num_threads(),
        **{name: installed[name] for name in packages if name in installed},
    }


def fma_loop(lanes: int) -> ir.Module:
    """`spin(pointer)`: nothing but fused multiply-adds on registers, started from and summed into `*pointer`."""
    vector, counter = ir.VectorType(ir.FloatType(), lanes), ir.IntType(64)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    spin = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "spin")
    entry, loop, done = (spin.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    operand = builder.load(spin.args[0], align=4)
    builder.branch(loop)

    builder.position_at_end(loop)
    step, chains = builder.phi(counter), [builder.phi(vector) for _ in range(CHAINS)]
    updated = [builder.call(fma, [operand, operand, chain]) for chain in chains]
    for index, (chain, value) in enumerate(zip(chains, updated, strict=True)):
        chain.add_incoming(vector([float(index)] * lanes), entry)
        chain.add_incoming(value, loop)
    following = builder.add(step, counter(1))
    step.add_incoming(counter(0), entry)
    step.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", following, counter(STEPS)), loop, done)

    builder.position_at_end(done)
    builder.store(functools.reduce(builder.fadd, updated), spin.args[0], align=4)
    builder.ret_void()
    return module


@functools.cache
def peak_flops() -> float:
    """float32 operations a second, with every thread issuing only fused multiply-adds."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    target = binding.Target.from_default_triple().create_target_machine(binding.get_host_cpu_name(), features.flatten())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(fma_loop(lanes))), target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    threads = torch.get_num_threads()
    operands = [(ctypes.c_float * lanes)() for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        best = min(seconds(lambda: list(pool.map(spin, operands))) for _ in range(PEAK_TRIES))
    return 2 * lanes * CHAINS * STEPS * threads / best


@functools.cache
def read_bandwidth() -> float:
    """Bytes a second that all threads together read from memory: the better of a sum and a matrix-vector product."""
    matrix = torch.ones(2**17, 1024)
    reads = (matrix.sum, functools.partial(torch.mv, matrix, torch.ones(1024)))
    return matrix.nbytes / min(seconds(read) for read in reads for _ in range(20))
