"""Chat with a small language model, its answers streamed as they are generated. End with Ctrl-D."""

import argparse
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fxlower

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
precision = parser.parse_args().precision

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
fxlower.compile(model, precision=precision)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

messages = []
print("Ask something. The first answer waits for the compiler.\n> ", end="", flush=True)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=200, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print("> ", end="", flush=True)
