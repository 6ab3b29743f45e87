"""What `make serving` installs."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from fxlower import tasks

ROOT = Path(__file__).parents[2]


def test_the_requirements_are_those_of_the_extra():
    lines = (each.partition("#")[0].strip() for each in (ROOT / "requirements-tasks.txt").read_text().splitlines())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [each for each in lines if each] == ["-r requirements-serving.txt", *extras["tasks"]]


@pytest.mark.optional
def test_a_fresh_environment_chats_without_torch(converted, tmp_path):
    subprocess.run(["make", "serving", f"SERVING={tmp_path}"], cwd=ROOT, check=True)
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))
    _, path = converted("window")
    answer = tasks.load(path).generate([{"role": "user", "content": "Hello"}], temperature=0, max_tokens=9).text()
    command = [tmp_path / "bin/fxlower", "chat", path, "--temperature", "0", "--max-tokens", "9"]
    printed = subprocess.check_output(command, input="Hello\n", text=True)
    assert list(filter(str.isprintable, printed)) == list(filter(str.isprintable, f"> {answer}> "))
