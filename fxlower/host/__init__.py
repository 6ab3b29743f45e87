"""All that depends on the operating system. It needs nothing but the standard library."""

from fxlower.host.system import HOST, Host

__all__ = ["HOST", "Host"]
