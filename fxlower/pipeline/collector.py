"""Keeps Python's cycle collector out of a compilation."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that live until it ends, and each full pass walks the model and all of torch."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
