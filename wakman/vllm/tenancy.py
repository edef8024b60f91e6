"""Tells the tenant of one of vLLM's requests, by whatever the operator has chosen to name it."""

import re
from collections.abc import Mapping

from wakman.control.settings import ADAPTER, API_KEY, AUTO_TENANT, HEADER, SALT
from wakman.traffic.recording.tenants import NO_TENANT, TenantKeyer
from wakman.vllm.labels import digest_of, labels_of
from wakman.vllm.protocols import VllmRequest

_KEYED_NAME = re.compile("[0-9a-f]{12}")


class Tenancy:
    """`source` is the setting `tenant`. `weights` are by plain names, or by keyed ones."""

    def __init__(self, secret: str, source: str, weights: Mapping[str, float] | None) -> None:
        self._key, weights = TenantKeyer(secret), weights or {}
        self.is_chosen = source != AUTO_TENANT
        """Only then does admission share by tenant, since any client can make up a salt."""
        self._kinds = (source.partition(":")[0],) if self.is_chosen else (SALT, ADAPTER)
        self._weights = {
            self._key(kind, digest_of(name) if kind == API_KEY else name): weight
            for name, weight in weights.items()
            for kind in self._kinds
        }
        self._weights |= {
            int(name, 16): weights[name] for name in filter(_KEYED_NAME.fullmatch, weights)
        }

    def tenant_of(self, request: VllmRequest) -> int:
        for kind in self._kinds:
            if kind in (HEADER, API_KEY):
                name = labels_of(request).tenant
            elif kind == SALT:
                name = request.cache_salt or ""
            else:
                name = request.lora_request.lora_name if request.lora_request else ""
            if name:
                return self._key(kind, name)
        return NO_TENANT

    def weight_of(self, tenant: int) -> float:
        return self._weights.get(tenant, 1.0)
