"""Save a chat model as one program, with its tokenizer, for `run_chat.py`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

import fxlower

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """Takes the tokens that follow those it has seen, and gives the logits of the next. The cache is its state."""

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.cache = model, StaticCache(config, max_cache_len=capacity)
        self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens[None], past_key_values=self.cache, logits_to_keep=1).logits[0, 0].float()


@torch.no_grad()
def exported(model: PreTrainedModel, capacity: int) -> torch.export.ExportedProgram:
    any_length = [{0: torch.export.Dim.DYNAMIC}]
    return torch.export.export(Decoder(model, capacity), (torch.arange(3),), dynamic_shapes=any_length)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
    parser.add_argument("--capacity", type=int, default=4096, help="the most tokens in a conversation")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save(str(arguments.folder / "tokenizer.json"))
    decoder = exported(AutoModelForCausalLM.from_pretrained(NAME), arguments.capacity)
    fxlower.lower(decoder, "i64[tokens]", precision=arguments.precision).save(arguments.folder / "chat.fxl")
