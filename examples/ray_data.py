"""Maps a saved program over a data set with Ray Data. The workers on one machine share the weights' pages.

It needs `pip install "ray[data]"`. On a cluster, each machine must have the program's file at the same path.
"""

import argparse

import numpy as np
import ray

import fxlower


class Predictor:
    """Each worker makes one. The program arrives as its path and checksum, and the worker maps that file."""

    def __init__(self, program: fxlower.Program) -> None:
        self._program = program

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return batch | {"result": self._program.run(**batch)}


def predictions(path: str, rows: ray.data.Dataset, workers: int) -> ray.data.Dataset:
    """The columns of `rows` are named as the program's inputs, and the program returns one tensor."""
    program = fxlower.load(path, threads=1)  # This fills the cache, so the workers on this machine compile nothing.
    pool = ray.data.ActorPoolStrategy(size=workers)
    return rows.map_batches(Predictor, fn_constructor_args=[program], batch_size=64, compute=pool, num_cpus=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="a file that `program.save` wrote")
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("destination", help="a folder for the results")
    parser.add_argument("--workers", type=int, default=2, help="leave the cluster a core to read and write with")
    arguments = parser.parse_args()
    results = predictions(arguments.program, ray.data.read_parquet(arguments.source), arguments.workers)
    results.write_parquet(arguments.destination)
