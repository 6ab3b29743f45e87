"""Run a pretrained model in eager PyTorch and through fxlower, and compare the times and the results."""

import argparse
import statistics
import timeit

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A compiler should change how long the answer takes, and nothing else. " * count for count in range(1, 9)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
precision = parser.parse_args().precision

model = AutoModel.from_pretrained(NAME).eval()
inputs = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="pt")
compiled = torch.compile(model, backend="fxlower", options={"precision": precision})


def milliseconds(run: torch.nn.Module) -> float:
    return 1e3 * statistics.median(timeit.repeat(lambda: run(**inputs), number=1, repeat=15))


with torch.no_grad():
    print(f"Compiling {NAME} for {len(TEXTS)} texts of up to {inputs.input_ids.shape[1]} tokens ...")
    difference = (compiled(**inputs).last_hidden_state - model(**inputs).last_hidden_state).abs().max()
    eager_time, compiled_time = milliseconds(model), milliseconds(compiled)

print(f"eager    {eager_time:6.1f} ms")
print(f"fxlower  {compiled_time:6.1f} ms  ({eager_time / compiled_time:.2f}x)")
print(f"largest difference  {difference:.1e}")
