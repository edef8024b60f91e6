"""Downloads one file, or says why it could not."""

from http.client import HTTPException, IncompleteRead
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from wakman.errors import WakmanError, one_line

TIMEOUT_SECONDS = 60.0
MAX_BYTES = 256 * 2**20
"""The largest download, so that a reply that never ends cannot fill the memory."""


def download(url: str) -> bytes:
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as reply:
            content: bytes = reply.read(MAX_BYTES + 1)
            missing = reply.length  # A read with a limit does not mind an early end.
    except (OSError, HTTPException, ValueError) as error:
        raise WakmanError(f"cannot fetch {url}: {_cause(error)}") from None
    if len(content) > MAX_BYTES:
        raise WakmanError(f"cannot fetch {url}: it is larger than {MAX_BYTES:,} bytes")
    if missing:
        raise WakmanError(f"cannot fetch {url}: {_cause(IncompleteRead(content))}")
    return content


def _cause(error: Exception) -> str:
    if isinstance(error, HTTPError):
        error.close()
        return f"the server answered HTTP {error.code} {error.reason}"
    if isinstance(getattr(error, "reason", error), TimeoutError):
        return f"the server was silent for {TIMEOUT_SECONDS:g} s"
    if isinstance(error, URLError):
        return f"no connection ({error.reason}); check the network, or give mirror=URL"
    if isinstance(error, IncompleteRead | ConnectionError):
        return "the download was cut off"
    return one_line(error)
