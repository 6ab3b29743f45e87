"""All that depends on the operating system. It needs nothing but the standard library."""

import sys

from fxlower.host.posix import Linux, MacOS
from fxlower.host.system import Host
from fxlower.host.windows import Windows

HOST: Host = {"linux": Linux, "darwin": MacOS, "win32": Windows}.get(sys.platform, Host)()

__all__ = ["HOST", "Host"]
