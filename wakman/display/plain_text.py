"""Escapes control characters in a user's text, so that printing it is safe."""


def printable(text: str) -> str:
    """Spell out control characters, and bytes that were no UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
