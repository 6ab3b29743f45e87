"""The errors of the compiler itself."""


class CompilerBug(AssertionError):
    """fxlower broke one of its own rules. Never a reason to fall back."""
