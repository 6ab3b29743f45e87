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


@torch.no_grad()
def require_eagers_answers(model: PreTrainedModel, decoder: torch.export.ExportedProgram, capacity: int) -> None:
    """Export bakes in what a cache counts in Python, as a sliding window's does. Only later calls show that."""
    window = getattr(model.config, "sliding_window", None) or 0
    tokens = torch.randint(model.config.vocab_size, (min(window + 12, capacity),))
    session, expected = fxlower.lower(decoder).new_session(), model(tokens[None]).logits[0].float()
    ends = sorted({min(end, len(tokens)) for end in (5, 6, 7, len(tokens) - 1, len(tokens))})
    for part, end in zip(tokens.tensor_split(ends[:-1]), ends, strict=True):
        error = (session.run(part) - expected[end - 1]).norm() / expected[end - 1].norm()
        if not error < max(1e-3, 16 * torch.finfo(model.dtype).eps):
            raise SystemExit(f"Not saved: after {end} tokens, the exported model is {error:.1%} from the original.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
    parser.add_argument("--capacity", type=int, default=4096, help="the most tokens in a conversation")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save(str(arguments.folder / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(NAME)
    require_eagers_answers(model, decoder := exported(model, arguments.capacity), arguments.capacity)
    fxlower.lower(decoder, "i64[tokens]", precision=arguments.precision).save(arguments.folder / "chat.fxl")
