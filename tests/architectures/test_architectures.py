"""A slice of the sweep: one architecture for each thing that is hard to compile, and a seeded few of the others."""

import random

import pytest

from tests.architectures.sweep import outcome

ORDINARY = [
    ("masked", "albert"),
    ("masked", "deberta-v2"),
    ("image", "deit"),
    ("seq2seq", "bart"),
    ("causal", "gpt_neox"),
]


@pytest.mark.parametrize(
    ("task", "name", "entry"),
    [
        ("causal", "qwen3_next", "compiled"),
        ("causal", "llama4_text", "saved"),
        ("causal", "bloom", "converted"),  # Its trace rules out a single token.
        ("causal", "qwen4_text", "converted"),  # Its cache pools tokens, and it needs fixed lengths.
        *(
            (*each, entry)
            for each, entry in zip(random.Random(0).sample(ORDINARY, 2), ("compiled", "saved"), strict=True)
        ),
    ],
)
def test_it_is_whole(task, name, entry):
    assert outcome(task, name, entry) == ("whole", "")
