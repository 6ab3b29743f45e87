"""Chat with the model that `save_chat.py` saved. It needs neither PyTorch nor transformers. End with Ctrl-D."""

import argparse
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fxlower

END = "<|im_end|>"
MOST_NEW_TOKENS = 200

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder

tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
program = fxlower.load(folder / "chat.fxl")

# The program remembers the conversation, so it is given only what is new.
unread = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
print("> ", end="", flush=True)
for line in sys.stdin:
    text = f"{unread}{END}\n<|im_start|>user\n{line.strip()}{END}\n<|im_start|>assistant\n"
    logits, stream, unread = program.run(np.array(tokenizer.encode(text).ids)), DecodeStream(), ""
    for _ in range(MOST_NEW_TOKENS):
        if (token := int(logits.argmax())) == tokenizer.token_to_id(END):
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        logits = program.run(np.array([token]))
    print("\n> ", end="", flush=True)
