"""`torch.compile(...).aot_compile`, which pickles what a backend returned to AOTAutograd.

The package does not import this by itself, since Inductor's modules are slow to load.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.output_code import OutputCode

from fxlower.frontend.torch_private.reuse import pickled_with_closures


@contextlib.contextmanager
def without_torchs_disk_cache() -> Iterator[None]:
    """Turns torch's disk cache off.

    Its key does not name the backend, so it would mix fxlower's graphs with those of another.
    """
    with (
        mock.patch.object(AOTAutogradCache, "_lookup", return_value=None),
        mock.patch.object(AOTAutogradCache, "_write_to_local_cache"),
    ):
        yield


class Picklable(OutputCode):
    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function, self._pickled = function, b""
        self._boxed_call = True  # On the instance, from which AOTAutograd's wrappers copy it.

    def __call__(self, inputs: Any) -> Any:
        return self._function(inputs)

    def __getstate__(self) -> dict[str, bytes]:
        if not self._pickled:
            self._pickled = pickled_with_closures(self._function)
        return {"_pickled": self._pickled}

    def __copy__(self) -> "Picklable":
        return self

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        self._function = pickle.loads(self._pickled)
