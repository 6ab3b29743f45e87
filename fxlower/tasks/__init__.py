"""Whole tasks on one file: generating text, embedding, reranking and transcribing.

Only `convert` needs PyTorch and transformers. This layer uses programs as any user would, and no other knows of it.
"""

import os

import fxlower
from fxlower.tasks.description import Description
from fxlower.tasks.embedding import Embedder, Reranker
from fxlower.tasks.engine import Busy, Piece, Token
from fxlower.tasks.generation import Generator
from fxlower.tasks.sampling import Sampling
from fxlower.tasks.transcription import Transcriber

__all__ = ["Busy", "Embedder", "Generator", "Piece", "Reranker", "Sampling", "Task", "Token", "Transcriber", "load"]

Task = Generator | Embedder | Reranker | Transcriber


def load(
    path: str | os.PathLike[str], *, context: int | None = None, parallel: int = 8, threads: int | None = None
) -> Task:
    """Open a file that `fxlower convert` wrote.

    `context` is the most tokens of a prompt and its answer together, and `parallel` the most answers under way at once.
    """
    program = fxlower.load(path, threads=threads)
    description = Description.of(program, path)
    match description.task:
        case "embed":
            return Embedder(program, description)
        case "rerank":
            return Reranker(program, description)
        case "transcribe":
            return Transcriber(program, description, context, parallel)
    return Generator(program, description, context, parallel)
