"""The errors of the compiler itself."""


class ShapeError(RuntimeError):
    """Types or sizes that cannot fit together. A RuntimeError, as in eager."""


class CompilerBug(AssertionError):
    """fxlower broke one of its own rules. Never a reason to fall back."""
