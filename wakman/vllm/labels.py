"""What the API server and an engine tell each other about a request, beyond what vLLM does.

Labels go in a request's `trace_headers`. vLLM copies only its own two headers there, so a client
cannot forge one, as it could through `vllm_xargs`. A refusal comes back as an error's message.
"""

import math
import re
from hashlib import sha256
from typing import Any, NamedTuple

from wakman.admission_config import ANY_TOKENS

_KEY = "wakman"
_REFUSAL = re.compile(r"The server is overloaded, and [\w' ]+\. Retry in (\d+) s\.")


class Refused(NamedTuple):
    message: str
    retry_after: int


class Labels(NamedTuple):
    timeout: float = math.inf
    """The seconds after which the client hangs up without the whole reply."""
    max_tokens: int = ANY_TOKENS
    """With a timeout, the most that the reply may have."""
    tenant: str = ""
    """The text of the header that names its tenant, or the digest of its API key."""
    is_surplus: bool = False
    """Whether it came while the queue was at its limit."""

    def as_headers(self) -> dict[str, str]:
        text = f"{self.timeout} {self.max_tokens} {self.is_surplus:d} {self.tenant}"
        return {} if self == _UNSET else {_KEY: text}


_UNSET = Labels()


def labels_of(request: Any) -> Labels:
    """Take the labels out of an engine's request's headers, which vLLM sends with each token."""
    if request.trace_headers and (text := request.trace_headers.pop(_KEY, None)):
        timeout, max_tokens, is_surplus, tenant = text.split(" ", 3)
        request.wakman_labels = Labels(float(timeout), int(max_tokens), tenant, is_surplus == "1")
        request.trace_headers = request.trace_headers or None
    return getattr(request, "wakman_labels", _UNSET)


def digest_of(api_key: str) -> str:
    """Return what stands for an API key, which never leaves the API server."""
    return sha256(api_key.encode()).hexdigest()


def refusal_message(retry_after: float, is_shed: bool) -> str:
    cause = "its queue is full" if is_shed else "would not answer within this call's timeout"
    return f"The server is overloaded, and {cause}. Retry in {retry_after:.0f} s."


def refusal_in(text: str) -> Refused | None:
    """Find a refusal of ours in the text of an error."""
    return Refused(found[0], int(found[1])) if (found := _REFUSAL.search(text)) else None
