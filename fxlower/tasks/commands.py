"""The commands `convert`, `chat`, `transcribe` and `serve`."""

import argparse
import ipaddress
import os
import socket
import sys
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from fxlower import tasks
from fxlower.options import PRECISIONS

T = TypeVar("T")


def main(argv: Sequence[str]) -> None:
    arguments = (parser := _parser()).parse_args(argv)
    try:
        arguments.command(arguments)
    except (OSError, ValueError, MemoryError) as error:
        parser.exit(1, f"cannot {argv[0]}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fxlower")
    commands = parser.add_subparsers(required=True)

    def command(run: Any) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__.lstrip("_"), description=run.__doc__)
        own.set_defaults(command=run)
        if run is not _convert:
            own.add_argument("file", type=Path, help="one that `fxlower convert` wrote")
            own.add_argument("--context", type=int, help="the most tokens of a prompt and its answer; by default 4096")
            own.add_argument("--threads", type=int, help="by default the physical cores")
        return own

    convert, chat, transcribe, serve = map(command, (_convert, _chat, _transcribe, _serve))
    convert.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    convert.add_argument("file", type=Path)
    convert.add_argument("--precision", choices=PRECISIONS, default="exact")
    convert.add_argument("--int8-cache", action="store_true", help="hold keys and values in 8 bits, for long contexts")
    convert.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    chat.add_argument("--system", help="the system prompt")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int, help="of each answer")
    transcribe.add_argument("audio", type=Path)
    transcribe.add_argument("--language", help="a code such as en; by default it is detected")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--parallel", type=int, default=8, help="the most answers under way at once")
    serve.add_argument("--api-key", default=os.environ.get("FXLOWER_API_KEY"), help="by default $FXLOWER_API_KEY")
    return parser


def _convert(arguments: argparse.Namespace) -> None:
    """Turn a Hugging Face model into one file, which runs without PyTorch."""
    from fxlower.tasks.conversion import convert

    warnings.simplefilter("ignore", FutureWarning)  # torch.export warns of its own code.
    report = convert(
        arguments.model,
        arguments.file,
        precision=arguments.precision,
        int8_cache=arguments.int8_cache,
        trust_remote_code=arguments.trust_remote_code,
        say=lambda step: print(step, file=sys.stderr, flush=True),
    )
    size = f"{report.nbytes / 2**20:.1f} MiB"
    print(f"{arguments.file}: {size}, to {report.task}; its results are {report.error:.2g} off transformers'")


def _opened(arguments: argparse.Namespace, kind: type[T]) -> T:
    task = tasks.load(arguments.file, context=arguments.context, threads=arguments.threads)
    if not isinstance(task, kind):
        raise ValueError(f"the task of {arguments.file} is to {task.description.task}")
    return task


def _chat(arguments: argparse.Namespace) -> None:
    """Talk with a model. End with Ctrl-D."""
    generator = _opened(arguments, tasks.Generator)
    settings = {name: each for name in ("temperature", "max_tokens") if (each := getattr(arguments, name)) is not None}
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages += {"role": "user", "content": line.strip()}, (reply := {"role": "assistant", "content": ""})
        for piece in generator.generate(messages[:-1] if generator.description.template else line.strip(), **settings):
            print(_printable(piece.text), end="", flush=True)
            reply["content"] += piece.text
        print("\n> ", end="", flush=True)


def _printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return "".join(each for each in text if unicodedata.category(each) != "Cc" or each in "\n\t")


def _transcribe(arguments: argparse.Namespace) -> None:
    """Print what is said in a recording."""
    for part in _opened(arguments, tasks.Transcriber).parts(arguments.audio, arguments.language):
        print(_printable(part.strip()), flush=True)


def _serve(arguments: argparse.Namespace) -> None:
    """Serve a model over HTTP, in OpenAI's protocol."""
    import uvicorn

    from fxlower.tasks.server.app import application

    if arguments.api_key == "":
        raise ValueError("the API key is empty")
    if not 0 <= arguments.port < 1 << 16:
        raise ValueError(f"{arguments.port} is not a port")
    family, *_, address = socket.getaddrinfo(arguments.host, arguments.port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family, backlog=2048) as listener:
        host, port = listener.getsockname()[:2]
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = tasks.load(
            arguments.file, context=arguments.context, parallel=arguments.parallel, threads=arguments.threads
        )
        task.warm_up()
        is_local = ipaddress.ip_address(host).is_loopback
        hosts = {"localhost", "127.0.0.1", "::1", host, arguments.host} if is_local and not arguments.api_key else None
        if not (is_local or arguments.api_key):
            print("anyone who can reach this address can use the model: consider --api-key", file=sys.stderr)
        print(
            f"serving {_printable(task.description.name)} at http://{f'[{host}]' if ':' in host else host}:{port}/v1",
            flush=True,
        )
        app = application(task, arguments.api_key, hosts)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
