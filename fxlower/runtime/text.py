"""Keeps names from the user's program as text."""


def printable(text: str) -> str:
    """Control characters are spelled out, so that none can steer a terminal or break a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
