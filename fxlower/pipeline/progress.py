"""One line on a terminal that says what a long compilation is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.5
_ERASE = "\r\x1b[K"

_local = threading.local()


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """The outermost and the innermost activity are shown, with the time since the outermost began."""
    activities: list[str] = vars(_local).setdefault("activities", [])
    is_shown = not activities and sys.stderr is not None and sys.stderr.isatty()
    activities.append(activity)
    try:
        with _ticking(activities) if is_shown else contextlib.nullcontext():
            yield
    finally:
        activities.pop()


@contextlib.contextmanager
def _ticking(activities: list[str]) -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            shown = ", ".join(dict.fromkeys(activities[:1] + activities[-1:]))
            line = f"fxlower is compiling: {shown}, {time.monotonic() - start:.0f} s"
            print(_ERASE + line, end="", file=sys.stderr, flush=True)
            done.wait(_TICK_SECONDS)
        print(_ERASE, end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, name="fxlower-progress", daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
