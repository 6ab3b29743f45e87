import functools

import pytest
import torch

from fxlower.tasks.conversion import convert
from tests.architectures.shrunk import byte_tokenizer, model_of

KINDS = {
    "window": ("causal", "mistral"),
    "hybrid": ("causal", "qwen3_next"),
    "encoder-decoder": ("seq2seq", "bart"),
}


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """For a kind, a small model and its file."""

    @functools.cache
    def of(kind):
        torch.manual_seed(0)
        model, folder = model_of(*KINDS[kind], initializer_range=0.3, init_std=0.3), tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        convert(folder, folder / "model.fxl")
        return model.requires_grad_(False), folder / "model.fxl"

    return of
