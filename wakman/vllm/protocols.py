"""The parts of vLLM's objects that the hooks read, as types against which mypy checks the hooks.

Each member here is also in `CONTRACT`, which is checked against the installed vLLM. A method that
the hooks only wrap is left out, since its wrapper passes on whatever arguments it gets.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol


class VllmRequest(Protocol):
    request_id: str
    client_index: int
    arrival_time: float
    priority: int
    status: Enum
    session_id: str | None
    cache_salt: str | None
    lora_request: Any
    trace_headers: Mapping[str, str] | None
    kv_transfer_params: Mapping[str, object] | None
    prefix_cache_hit_limit: int | None
    has_encoder_inputs: bool
    block_hashes: list[bytes]
    num_prompt_tokens: int
    num_output_tokens: int
    num_computed_tokens: int
    num_tokens: int

    def is_finished(self) -> bool: ...
    def __lt__(self, other: "VllmRequest") -> bool: ...


class RequestQueue(Protocol):
    def peek_request(self) -> VllmRequest: ...
    def pop_request(self) -> VllmRequest: ...
    def remove_request(self, request: VllmRequest) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[VllmRequest]: ...


class Block(Protocol):
    block_id: int
    block_hash: bytes | None
    block_hash_num_tokens: int | None
    ref_cnt: int


class FreeBlockQueue(Protocol):
    num_free_blocks: int

    def remove(self, block: Block) -> None: ...
    def get_all_free_blocks(self) -> list[Block]: ...


class BlockPool(Protocol):
    blocks: Sequence[Block]
    free_block_queue: FreeBlockQueue
    hash_block_size: int
    num_gpu_blocks: int

    def get_num_free_blocks(self) -> int: ...


class GroupManager(Protocol):
    block_size: int
    num_cached_block: Mapping[str, int]
    manager_config: Any

    def prefix_cacheable(self, config: object) -> bool: ...


class Coordinator(Protocol):
    single_type_managers: Sequence[GroupManager]
    retention_interval: int | None
    enable_partial_hash_hits: bool


class CacheManager(Protocol):
    block_pool: BlockPool
    coordinator: Coordinator

    def prefix_cache_lookup_enabled(self, request: VllmRequest) -> bool: ...


class VllmScheduler(Protocol):
    vllm_config: Any
    kv_cache_manager: CacheManager
    connector: Any
    policy: Enum
    current_step: int
    max_num_scheduled_tokens: int
    max_num_running_reqs: int
    requests: Mapping[str, VllmRequest]
    running: Sequence[VllmRequest]
    waiting: RequestQueue
    async_kv_waiting: RequestQueue
