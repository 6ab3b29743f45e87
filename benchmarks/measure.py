"""Timing and comparing, shared by the suites."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch

# Each library's idle threads spin for a while after a call, and would slow the next contender.
SETTLE_SECONDS = 0.06
TURN_SECONDS = 0.25
BRIEF_TURN_SECONDS = 0.015


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def interleave(calls: Mapping[Any, Callable[[], object]], rounds: int, *, brief: bool = False) -> dict[Any, float]:
    """The median seconds of each call. They take turns, so that a drift of the machine reaches all alike.

    `brief` turns are for contenders that all use PyTorch's threads, and so need no pause between them.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0 if brief else SETTLE_SECONDS)
            turn = [seconds(call)]
            while sum(turn) < (BRIEF_TURN_SECONDS if brief else TURN_SECONDS):
                turn.append(seconds(call))
            samples[name] += turn[1:] or turn  # The first call of a turn wakes the threads and refills the caches.
    return {name: statistics.median(times) for name, times in samples.items()}


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, relative to the largest expected value."""
    return float((result.double() - expected.double()).abs().max() / expected.abs().max())


def rms_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The root mean square of the difference, relative to that of the expected values."""
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def resident_mib() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def in_fresh_process(function: Callable[..., Any], *args: object) -> Any:
    """For measurements that anything compiled or allocated earlier would distort."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def with_speedups(rows: list[dict[str, Any]], column: str = "ms") -> list[dict[str, Any]]:
    """The rows of one workload, each with its speed over eager's row if there is one."""
    eager = next((row[column] for row in rows if row["contender"] == "eager"), None)
    return [row | {"x eager": eager / row[column]} for row in rows] if eager else rows
