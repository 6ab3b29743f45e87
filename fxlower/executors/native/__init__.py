"""The native executor: a code generator over the core graph, through LLVM."""

from fxlower.executors.native.compile import cache
from fxlower.executors.native.executor import NativeExecutor, available, describe_host

__all__ = ["NativeExecutor", "available", "cache", "describe_host"]
