"""Converted files, and `fxlower serve` on them."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import openai
import psutil
import torch

from benchmarks import peers

FXLOWER = [sys.executable, "-m", "fxlower"]


def converted_file(checkpoint: str, precision: str, *flags: str) -> Path:
    """Converting is slow, so the file is kept."""
    path = peers.kept_files() / f"{checkpoint.replace('/', '--')}-{precision}{''.join(flags)}.fxl"
    if not path.exists():
        command = [*FXLOWER, "convert", checkpoint, path, "--precision", precision, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


@contextlib.contextmanager
def served(file: Path, *flags: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [*FXLOWER, "serve", file, "--port", "0", "--threads", str(torch.get_num_threads()), *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, direct = server.stdout.readline().split()[-1], openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
                yield client, server
        finally:
            server.terminate()
