"""Keeps a user's text from acting on a terminal."""


def printable(text: str) -> str:
    """Spell out control characters, and bytes that were no UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
