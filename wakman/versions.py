"""Checks the version that a stored file gives for its format."""

import json

from wakman.errors import WakmanError


def check_version(version: object, newest: int, subject: object = "it") -> None:
    """Refuse all but a whole number from 1 to `newest`. Only a later one calls for an upgrade."""
    if version is None:
        raise WakmanError(f"{subject} has no format version")
    if type(version) is not int or version < 1:
        cause = ", with no quotes" * isinstance(version, str)
        raise WakmanError(
            f"{subject} has {json.dumps(version)[:40]} as its format_version, which must be a "
            f"whole number from 1 up{cause}"
        )
    if version > newest:
        raise WakmanError(
            f"{subject} has format version {version}, and this wakman reads up to {newest}; "
            "upgrade wakman"
        )


def check_written_version(text: str | None, newest: int, subject: object = "it") -> None:
    """Check the version of a safetensors file, whose metadata are all text."""
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise WakmanError(f"{subject} has no format version, but {text[:40]!r} in its place")
    check_version(text and int(text), newest, subject)
