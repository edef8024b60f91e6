"""Gives tenants keyed names, since a cache salt is a secret and an adapter's name is a client's."""

import hmac
import os

NO_TENANT = 0
_BYTES = 6


class TenantKeyer:
    def __init__(self, secret: str) -> None:
        # Copying a keyed HMAC is quicker than `hmac.digest`, which also releases the GIL.
        self._keyed = hmac.new(os.fsencode(secret), digestmod="sha256")

    def __call__(self, kind: str, name: str) -> int:
        """Return the id of the tenant that has this name, as a `salt` or another `kind`."""
        keyed = self._keyed.copy()
        keyed.update(f"{kind}:{name}".encode(errors="surrogatepass"))
        return int.from_bytes(keyed.digest()[:_BYTES])


def tenant_name(tenant: int) -> str:
    return "none" if tenant == NO_TENANT else f"{tenant:0{2 * _BYTES}x}"
