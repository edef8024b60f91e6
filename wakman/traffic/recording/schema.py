"""The fields of a recorded request. A recording's header lists those that it has."""

import struct
from typing import Any, NamedTuple

FORMAT = "wakman-recording"
FORMAT_VERSION = 2
CHECKSUM = struct.Struct("<I")
PART = "part"
"""The key that numbers the files of a recording which rotates."""
GROUPS = "groups"
"""The entry in a header's `needs` which says that its layout lists a model's own groups."""

TYPES = {
    **{"int8": "b", "int16": "h", "int32": "i", "int64": "q", "float32": "f", "float64": "d"},
    **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
}
"""The types that a field may have, each with its code in `struct`."""

FIRST_FIELDS = {
    "number": "uint64",
    **dict.fromkeys(("arrived", "admitted", "finished"), "float64"),
    **dict.fromkeys(("prompt_tokens", "output_tokens", "hit_tokens"), "uint32"),
    **dict.fromkeys(("resets", "shed", "blocks"), "uint32"),
}
"""The fields that every recording has. A recording of version 1 has no others."""
FIELDS = FIRST_FIELDS | {
    "first_token": "float64",
    "preemptions": "uint32",
    "priority": "int64",
    "aborted": "uint8",
    "tenant": "uint64",
}


class RecordedArray(NamedTuple):
    name: str
    type: str
    length: str
    """The field that tells how many items each request has."""


HASHES = RecordedArray("hashes", "int64", "blocks")


class RequestSchema(NamedTuple):
    """A request is its head of fields, then its arrays, then the checksum of both."""

    fields: dict[str, str]
    arrays: tuple[RecordedArray, ...] = (HASHES,)

    def head(self) -> struct.Struct:
        return struct.Struct("<" + "".join(TYPES[kind] for kind in self.fields.values()))

    def described(self) -> dict[str, Any]:
        """Return the keys of a header that tell this schema."""
        return {
            "fields": [list(field) for field in self.fields.items()],
            "arrays": [list(array) for array in self.arrays],
        }


def schema_of(header: dict[str, Any]) -> RequestSchema | None:
    """Return the schema that a header tells, or None if it makes no sense."""
    if header["format_version"] == 1:
        return RequestSchema(FIRST_FIELDS)
    try:
        fields = dict(header["fields"])
        arrays = tuple(RecordedArray(*array) for array in header["arrays"])
        is_sound = (
            len(fields) == len(header["fields"])
            and FIRST_FIELDS.keys() <= fields.keys()
            and all(type(name) is str and name for name in fields)
            and all(kind in TYPES and kind == FIELDS.get(n, kind) for n, kind in fields.items())
            and all(kind in TYPES and "uint" in fields[length] for _, kind, length in arrays)
            and [array for array in arrays if array.name == HASHES.name] == [HASHES]
        )
    except (KeyError, TypeError, ValueError):
        return None
    return RequestSchema(fields, arrays) if is_sound else None
