"""Embedders and rerankers against their libraries, through Python and over HTTP."""

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from fxlower import tasks
from fxlower.tasks.conversion import convert
from tests.tasks.serving import served

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sat.", "", "Straße \U0001f600 [SEP]", "word " * 400, *(f"line {n} " * n for n in range(1, 30))]


def test_an_embedder(tmp_path):
    model = SentenceTransformer(NAME, config_kwargs={"num_hidden_layers": 2})
    model.save(str(tmp_path))
    convert(tmp_path, path := tmp_path / "model.fxl")
    wanted = model.encode(TEXTS)
    np.testing.assert_allclose(tasks.load(path).embed(TEXTS), wanted, atol=1e-5)
    with served(path) as client:
        for form in ({}, {"encoding_format": "float"}):  # The client asks for base64 unless told otherwise.
            found = client.embeddings.create(model="", input=TEXTS, **form)
            np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-5)
        tokens = model.tokenizer(TEXTS[0])["input_ids"]
        found = client.embeddings.create(model="", input=tokens)
        np.testing.assert_allclose(found.data[0].embedding, wanted[0], atol=1e-5)
        assert found.usage.prompt_tokens == len(tokens)
        for bad in ([], [[1] * 300], [10**9], ["a"] * 3000):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="", input=bad)


@torch.no_grad()
def test_a_reranker(tmp_path):
    config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=1, num_labels=1, initializer_range=0.1)
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_config(config).eval(),
        transformers.AutoTokenizer.from_pretrained(NAME),
    )
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    convert(tmp_path, path := tmp_path / "model.fxl")
    pairs = tokenizer(["Who sat?"] * len(TEXTS), TEXTS, padding=True, truncation=True, return_tensors="pt")
    wanted = model(**pairs).logits[:, 0].sigmoid()
    np.testing.assert_allclose(tasks.load(path).rerank("Who sat?", TEXTS), wanted, atol=1e-4)
    with served(path) as client:
        found = client.post("/rerank", body={"query": "Who sat?", "documents": TEXTS, "top_n": 3}, cast_to=object)
    assert [each["index"] for each in found["results"]] == wanted.topk(3).indices.tolist()
