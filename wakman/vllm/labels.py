"""What the API server and an engine tell each other about a request, beyond what vLLM does.

Labels go in a request's `trace_headers`. vLLM copies only its own two headers there, so a client
cannot forge one, as it could through `vllm_xargs`. A refusal comes back as an error's message.
"""

import json
import math
import re
from hashlib import sha256
from typing import Any, NamedTuple

_KEY = "wakman"
_REFUSAL = re.compile(r"The server is overloaded, and .*\. Retry in (\d+) s\.")


class Labels(NamedTuple):
    timeout: float = math.inf
    """The seconds after which the client hangs up without the whole reply."""
    max_tokens: int = 2**30
    """With a timeout, the most that the reply may have."""
    tenant: str = ""
    """The text of the header that names its tenant, or the digest of its API key."""
    is_surplus: bool = False
    """Whether it came while the queue was at its limit."""

    def as_headers(self) -> dict[str, str]:
        return {} if self == _UNSET else {_KEY: json.dumps(self)}


_UNSET = Labels()


def labels_of(request: Any) -> Labels:
    """Take the labels out of an engine's request's headers, which vLLM sends with each token."""
    if request.trace_headers and (text := request.trace_headers.pop(_KEY, None)):
        request.wakman_labels = Labels._make(json.loads(text))
        request.trace_headers = request.trace_headers or None
    return getattr(request, "wakman_labels", _UNSET)


def digest_of(api_key: str) -> str:
    """Return what stands for an API key, which never leaves the API server."""
    return sha256(api_key.encode()).hexdigest()


def refusal_message(retry_after: float, is_shed: bool) -> str:
    cause = "its queue is full" if is_shed else "would not answer within this call's timeout"
    return f"The server is overloaded, and {cause}. Retry in {retry_after:.0f} s."


def retry_after_in(message: str) -> int | None:
    """Return the seconds that a refusal of ours names, or None for any other error."""
    return int(found[1]) if (found := _REFUSAL.fullmatch(message)) else None
