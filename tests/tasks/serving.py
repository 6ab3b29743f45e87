"""A real server, in a process of its own that cannot import PyTorch."""

import contextlib
import os
import subprocess
import sys

import openai

_WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, transformers=None)
runpy.run_module("fxlower", run_name="__main__")
"""


@contextlib.contextmanager
def served(path, *options, key=None):
    command = [sys.executable, "-c", _WITHOUT_TORCH, "serve", str(path), "--port", "0", *options]
    variables = os.environ | ({"FXLOWER_API_KEY": key} if key else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=url, api_key=key or "none", max_retries=0, timeout=120, http_client=direct
            ) as client:
                yield client
        finally:
            server.terminate()
