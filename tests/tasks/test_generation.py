"""Converted models against transformers, alone and in the engine's batches."""

import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxlower.__main__
from fxlower import tasks
from fxlower.tasks import engine
from fxlower.tasks.conversion import ConversionError, caches, convert
from tests.architectures.shrunk import byte_tokenizer, model_of

GREEDY = {"temperature": 0, "ignore_eos": True}


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(4, 260), k=length)


def tokens_of(answer):
    return [token.id for piece in answer for token in piece.tokens]


def assert_greedy(model, prompt, answer):
    tokens = torch.tensor([prompt + answer[:-1]])
    if model.config.is_encoder_decoder:
        given = torch.tensor([[model.generation_config.decoder_start_token_id, *answer[:-1]]])
        logits = model(torch.tensor([prompt]), decoder_input_ids=given).logits[0]
    else:
        logits = model(tokens, use_cache=False).logits[0, -len(answer) :]
    torch.testing.assert_close(logits[range(len(answer)), answer], logits.amax(1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["window", "hybrid", "encoder-decoder"])
def test_the_engine(kind, converted):
    """One test for each kind, since converting takes the time."""
    model, path = converted(kind)
    generator = tasks.load(path, context=800, parallel=4)

    def answered(prompt, count=12):
        answer = generator.generate(prompt, max_tokens=count, **GREEDY)
        tokens = tokens_of(answer)
        assert len(tokens) == count
        assert_greedy(model, prompt, tokens)
        return answer.request.reused, tokens

    with ThreadPoolExecutor(9) as pool:
        prompts = [
            prompt_of(max(n, 1 + model.config.is_encoder_decoder), seed=n) for n in (1, 2, 700, 5, 140, 9, 33, 1, 60)
        ]
        list(pool.map(answered, prompts, range(40, 4, -4)))
    if kind != "encoder-decoder":
        system, question, other, third = (prompt_of(length, seed=-1 - length) for length in (150, 30, 20, 25))
        reused, answer = answered(system + question)
        assert reused == 0
        assert answered(system + question) == (179, answer)
        assert answered(system + question + answer + other)[0] == 191
        assert answered(system + other)[0] == (0 if kind == "hybrid" else 150)
        assert answered(system + third)[0] == 150


@pytest.mark.parametrize("kind", ["window", "encoder-decoder"])
def test_a_cache_in_8_bits(kind, converted, tmp_path):
    exact = converted(kind)[1]
    assert 0 < convert(exact.parent, tmp_path / "model.fxl", int8_cache=True).error < 0.05
    assert "i8[1," in str(fxlower.load(tmp_path / "model.fxl"))
    answers = (
        tasks.load(path).generate(prompt_of(150), max_tokens=1, logprobs=1, **GREEDY)
        for path in (exact, tmp_path / "model.fxl")
    )
    wanted, got = (next(iter(answer)).tokens[0].likeliest[0] for answer in answers)
    assert got == pytest.approx(wanted, abs=0.1)


def test_drafts_save_steps_and_change_nothing(converted, monkeypatch):
    _, path = converted("window")
    settings = {"seed": 3, "top_k": 2, "temperature": 0.3, "max_tokens": 60, "ignore_eos": True}
    monkeypatch.setattr(engine.drafts.Drafter, "draft", lambda self, tokens, most: [])
    plain = tokens_of(tasks.load(path).generate([9, 8], **settings))
    guesses = [9, 8, *(each + (at % 6 == 5) for at, each in enumerate(plain))]
    monkeypatch.setattr(
        engine.drafts.Drafter, "draft", lambda self, tokens, most: guesses[len(tokens) :][: max(most, 0)]
    )
    pieces = list(tasks.load(path).generate([9, 8], **settings))
    assert tokens_of(pieces) == plain
    assert len(pieces) <= 11


def test_a_draft_is_what_followed_before():
    drafter = engine.drafts.Drafter()
    assert drafter.draft([1, 2, 3, 4, 5, 6, 7, 2, 3], 7) == []
    assert drafter.draft([1, 2, 3, 4, 5, 6, 7, 2, 3, 4], 7) == [5, 6]
    drafter.note(2, 2)
    assert drafter.draft([1, 2, 3, 4, 5, 6, 7, 2, 3, 4, 5], 4) == [6, 7, 2, 3]


def test_log_probabilities_and_limits(converted):
    model, path = converted("window")
    generator, prompt = tasks.load(path, context=20), prompt_of(15)
    pieces = list(generator.generate(prompt, logprobs=3, **GREEDY))
    assert (len(tokens_of(pieces)), pieces[-1].finish_reason) == (5, "length")
    best = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(3)
    torch.testing.assert_close(
        torch.tensor(pieces[0].tokens[0].likeliest), torch.stack([best[1], best[0]], 1), rtol=0, atol=1e-4
    )
    for bad, message in [(prompt_of(20), "no room"), ([], "one or more"), ([500], "from 0 to 499"), ([{}], "role")]:
        with pytest.raises(ValueError, match=message):
            generator.generate(bad)


def test_the_chat_command(converted, monkeypatch, capsys):
    _, path = converted("window")
    monkeypatch.setattr(sys, "argv", ["fxlower", "chat", str(path), "--temperature", "0", "--max-tokens", "30"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    fxlower.__main__.main()
    answer = tasks.load(path).generate([{"role": "user", "content": "Hello"}], temperature=0, max_tokens=30).text()
    assert answer
    assert (
        "".join(filter(str.isprintable, capsys.readouterr().out)) == f"> {''.join(filter(str.isprintable, answer))}> "
    )


def test_a_program_that_differs_from_transformers_is_not_written(tmp_path, monkeypatch):
    """Here its cache forgets a token too early, which shows only past the window."""
    model_of("causal", "mistral", sliding_window=30, num_hidden_layers=1, initializer_range=0.3).save_pretrained(
        tmp_path
    )
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(caches._AtPosition, "_first", property(lambda self: torch.sym_max(self.position - 20, 0)))
    with pytest.raises(ConversionError, match=r"after 77 tokens the program is .* off"):
        convert(tmp_path, tmp_path / "model.fxl")
    assert not list(tmp_path.glob("*.fxl"))


def test_what_cannot_be_converted_or_opened(tmp_path):
    model_of("causal", "openai-gpt").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ConversionError, match="no cache"):
        convert(tmp_path, tmp_path / "model.fxl")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise SystemExit('remote code ran')")
    with pytest.raises(ConversionError, match="custom code"):
        convert(tmp_path, tmp_path / "model.fxl")
    fxlower.lower(torch.nn.ReLU(), examples=[(torch.ones(1),)]).save(tmp_path / "plain.fxl")
    with pytest.raises(fxlower.ProgramFileError, match="a plain program"):
        tasks.load(tmp_path / "plain.fxl")
