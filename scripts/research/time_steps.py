"""Times the steps of a transformer with random weights, at contexts of up to 128,000 tokens.

Run it as `python scripts/research/time_steps.py OUT.csv` on a GPU with 80 GB. It needs torch and
nothing of wakman. With `--steps` it times the steps that `sample_steps.py` drew from schedules, on
a shard of a 70B model. `fit_steps.py` checks the formula of docs/costs.md against either table.
"""

import csv
import json
import random
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right


class ModelShape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner_size: int
    vocabulary: int
    pool_tokens: int
    parts: int = 1
    """A whole step takes this many times as long as a step of this shape."""


class RequestGroup(NamedTuple):
    """Requests that each have `computed` tokens in the cache, and compute `tokens` more."""

    requests: int
    computed: int
    tokens: int

    @property
    def slots(self) -> int:
        return self.requests * (self.computed + self.tokens)


class PlannedStep(NamedTuple):
    """Some decodes and one prefill chunk, either of which may be absent."""

    decodes: int = 0
    decode_computed: int = 0
    chunk: int = 0
    chunk_computed: int = 0

    def groups(self) -> list[RequestGroup]:
        decoding = RequestGroup(self.decodes, self.decode_computed, 1)
        prefilling = RequestGroup(1, self.chunk_computed, self.chunk)
        return [group for group in (decoding, prefilling) if group.requests * group.tokens]


Attention = Callable[..., torch.Tensor]
"""A step's attention, which takes a layer's cache and the new tokens' queries, keys and values."""
Row = dict[str, object]

LLAMA_8B = ModelShape(32, 4096, 32, 8, 128, 14_336, 128_256, pool_tokens=400_000)
# One of four tensor-parallel shards. The pool fits beside a quarter of its layers and vocabulary.
LLAMA_70B_SHARD = ModelShape(20, 8192, 16, 2, 128, 7_168, 8_016, pool_tokens=1_280_000, parts=4)
TINY = ModelShape(2, 24, 4, 2, 8, 48, 64, pool_tokens=208)
TINY_STEPS = (PlannedStep(3, 40), PlannedStep(0, 0, 8, 100), PlannedStep(2, 30, 8, 50))

_LONGEST = 128_000
_CONTEXTS = (1_000, 2_000, 4_000, 8_000, 16_000, 32_000, 64_000, 96_000, _LONGEST)
_BATCHES = (1, 2, 3, 6, 12, 24, 48, 96, 192)
_CHUNKS = (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_MIXED_DECODES = ((8, 1_000), (64, 1_000), (24, 8_000), (8, 32_000), (2, _LONGEST))
_MIXED_CHUNKS, _MIXED_CONTEXTS = (128, 512, 2048), (0, 4_000, 32_000, 64_000, _LONGEST)
_MIN_REPEATS = 5
_FIGURES: dict[str, Callable[[list[float]], float]] = {
    "seconds": median,
    "fastest": min,
    "slowest": max,
}
_ROPE_BASE = 500_000.0
# vLLM's defaults, with which it bounds the splits of attention in a step that fits a CUDA graph.
_BLOCK_SIZE, _GRAPH_TOKENS, _GRAPH_SPLITS = 16, 512, 32


def planned_steps(pool_tokens: int) -> Iterator[PlannedStep]:
    """Yield the decode, prefill and mixed steps that fit the pool."""
    decodes = product(_BATCHES, (250, *_CONTEXTS), [0], [0])
    prefills = product([0], [0], _CHUNKS, (0, *_CONTEXTS))
    mixed = product(_MIXED_DECODES, product(_MIXED_CHUNKS, _MIXED_CONTEXTS))
    for batch, context, chunk, computed in (*decodes, *prefills, *(a + b for a, b in mixed)):
        step = PlannedStep(
            batch, min(context, _LONGEST - 1), chunk, min(computed, _LONGEST - chunk)
        )
        if sum(group.slots for group in step.groups()) <= pool_tokens:
            yield step


def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return causal attention for the last tokens. Tensors are by request, token and head."""
    tokens, length = queries.shape[1], keys.shape[1]
    # `is_causal` would align the queries with the first keys, and so skip the context.
    mask = causal_lower_right(tokens, length) if tokens > 1 else None
    q, k, v = (each.transpose(1, 2) for each in (queries, keys, values))
    # On a GPU it is better to fail than to time a slower kernel unawares.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if queries.is_cuda else SDPBackend.MATH):
        attended = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return attended.transpose(1, 2)


def attend_in_groups(
    groups: Sequence[RequestGroup], cache: torch.Tensor, *projected: torch.Tensor
) -> torch.Tensor:
    """Call PyTorch's kernel for each group, whose requests lie one after another in the cache."""
    outputs, slot, row = [], 0, 0
    for group in groups:
        rows, by_request = group.requests * group.tokens, (group.requests, -1)
        queries, keys, values = (p[row : row + rows].unflatten(0, by_request) for p in projected)
        own = cache[:, slot : slot + group.slots].unflatten(1, by_request)
        own[0, :, group.computed :], own[1, :, group.computed :] = keys, values
        outputs.append(attend(queries, own[0], own[1]).reshape(rows, -1))
        slot, row = slot + group.slots, row + rows
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def paged_attention(groups: Sequence[RequestGroup], model: "RandomTransformer") -> Attention:
    """Return one call of vLLM's FlashAttention 3 for all requests, whose blocks are scattered."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    shape, cache = model.shape, model.caches[0]
    integers = partial(torch.tensor, dtype=torch.int32, device=model.device)
    requests = [group for group in groups for _ in range(group.requests)]
    tokens = [each.tokens for each in requests]
    lengths = [each.computed + each.tokens for each in requests]
    counts = [-(-length // _BLOCK_SIZE) for length in lengths]
    free = torch.randperm(shape.pool_tokens // _BLOCK_SIZE, device=model.device)
    chains = free[: sum(counts)].split(counts)
    table = torch.nn.utils.rnn.pad_sequence(chains, batch_first=True).int()
    offsets = torch.arange(_BLOCK_SIZE, device=model.device)
    slots = [
        (chain[:, None] * _BLOCK_SIZE + offsets).flatten()[:length]
        for chain, length in zip(chains, lengths, strict=True)
    ]
    new_slots = torch.cat([own[-count:] for own, count in zip(slots, tokens, strict=True)])
    used = integers(lengths)
    batch = {
        "cu_seqlens_q": integers([0, *accumulate(tokens)]),
        "max_seqlen_q": max(tokens),
        "max_seqlen_k": max(lengths),
        "causal": True,
        "num_splits": _GRAPH_SPLITS if sum(tokens) <= _GRAPH_TOKENS else 0,
    }
    heads = {"num_heads_q": shape.heads, "num_heads_kv": shape.kv_heads, "headdim": shape.head_size}
    plan = get_scheduler_metadata(
        len(requests), cache_seqlens=used, page_size=_BLOCK_SIZE, **heads, **batch
    )
    batch |= {"seqused_k": used, "block_table": table, "scheduler_metadata": plan, "fa_version": 3}

    def attention(cache: torch.Tensor, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
        cache[0, new_slots], cache[1, new_slots] = new
        blocks = cache.unflatten(1, (-1, _BLOCK_SIZE))
        return flash_attn_varlen_func(queries, *blocks, **batch).flatten(1)

    # The check writes the new keys and values that it then gathers, so it covers the table too.
    sizes = (shape.heads, shape.kv_heads, shape.kv_heads)
    projected = [torch.randn(sum(tokens), size, shape.head_size).to(cache) for size in sizes]
    outputs = attention(cache, *projected).split(tokens)
    for output, queries, own in zip(outputs, projected[0].split(tokens), slots, strict=True):
        _require_near(output, attend(queries[None], *cache[:, None, own])[0].flatten(1))
    return attention


class RandomTransformer:
    """A Llama with a KV cache."""

    def __init__(self, shape: ModelShape, device: torch.device, dtype: torch.dtype) -> None:
        def drawn(*size: int, deviation: float | None = None) -> torch.Tensor:
            # A GPU multiplies zeros faster than real data, so the cache is random too.
            empty = torch.empty(size, device=device, dtype=dtype)
            return empty.normal_(std=deviation or size[-1] ** -0.5)

        self.shape, self.device = shape, device
        width, inner, attended = shape.width, shape.inner_size, shape.heads * shape.head_size
        projected = attended + 2 * shape.kv_heads * shape.head_size
        sizes = ((projected, width), (width, attended), (2 * inner, width), (width, inner))
        self.layers = [[drawn(*size) for size in sizes] for _ in range(shape.layers)]
        self.embedding = drawn(shape.vocabulary, width, deviation=1.0)
        self.head = drawn(shape.vocabulary, width)
        self.gain = torch.ones(width, device=device, dtype=dtype)
        pool = (2, shape.pool_tokens, shape.kv_heads, shape.head_size)
        self.caches = [drawn(*pool, deviation=1.0) for _ in range(shape.layers)]

    def prepare(
        self, groups: Sequence[RequestGroup], ids: torch.Tensor, is_paged: bool = False
    ) -> Callable[[], torch.Tensor]:
        """Return a function that takes the step, and returns each request's next logits."""
        attention = paged_attention(groups, self) if is_paged else partial(attend_in_groups, groups)
        requests = [group for group in groups for _ in range(group.requests)]
        lasts = torch.tensor([each.tokens for each in requests], device=self.device).cumsum(0) - 1
        positions = torch.cat([each.computed + torch.arange(each.tokens) for each in requests])
        speeds = _ROPE_BASE ** -(torch.arange(0, self.shape.head_size, 2) / self.shape.head_size)
        angles = torch.outer(positions, speeds)[:, None]
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.gain)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.gain)

        def step() -> torch.Tensor:
            state = self.embedding[ids]
            for (project, merge, up, down), cache in zip(self.layers, self.caches, strict=True):
                heads = (self._normed(state) @ project.T).unflatten(1, (-1, self.shape.head_size))
                turning, values = heads.split(self.shape.heads + self.shape.kv_heads, 1)
                turned = torch.addcmul(turning * cos, turning.roll(cos.shape[-1] // 2, -1), sin)
                queries, keys = turned.split(self.shape.heads, 1)
                state.addmm_(attention(cache, queries, keys, values), merge.T)
                gate, inner = (self._normed(state) @ up.T).chunk(2, 1)
                state.addmm_(functional.silu(gate) * inner, down.T)
            return self._normed(state[lasts]) @ self.head.T

        return step

    def _normed(self, state: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(state, self.gain.shape, self.gain, 1e-5)


def check_attention(model: RandomTransformer) -> None:
    """Check the attention's output, since a kernel that skipped context would look fast."""
    keys, values = model.caches[0][:, None, :_LONGEST]
    shape, length = model.shape, keys.shape[1]
    for tokens in (1, 16):
        queries = torch.randn(1, tokens, shape.heads, shape.head_size).to(keys)
        # The first head of the queries goes with the first head of the keys.
        q, k, v = (each[0, :, 0].double() for each in (queries, keys, values))
        future = torch.ones(tokens, length, device=model.device).triu(length - tokens + 1).bool()
        expected = (q @ k.T / shape.head_size**0.5).masked_fill(future, -torch.inf).softmax(1) @ v
        _require_near(attend(queries, keys, values)[0, :, 0], expected)


def _require_near(attended: torch.Tensor, expected: torch.Tensor) -> None:
    error = (attended.double() - expected).norm() / expected.double().norm()
    if not error < 0.02:
        raise SystemExit(f"attention is off by {error:.1%} for {len(expected)} new tokens")


def read_samples(path: Path, pool_tokens: int) -> list[tuple[Row, list[RequestGroup]]]:
    """Return each row of a table that `sample_steps.py` wrote, and its requests."""
    samples: list[tuple[Row, list[RequestGroup]]] = []
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            groups = [RequestGroup(1, *request) for request in json.loads(row["requests"])]
            if sum(group.slots + _BLOCK_SIZE for group in groups) > pool_tokens:
                raise ValueError(f"step {len(samples) + 1} outgrows {pool_tokens:,} tokens")
            samples.append((dict(row), groups))
    if not samples:
        raise ValueError("it has no steps")
    return samples


def time_step(
    model: RandomTransformer, groups: Sequence[RequestGroup], seconds: float, is_paged: bool
) -> list[float]:
    """Return the times of repeats that take about this long, after as long a warm-up."""
    tokens = sum(group.requests * group.tokens for group in groups)
    ids = torch.randint(model.shape.vocabulary, (tokens,), device=model.device)
    logits = model.prepare(groups, ids, is_paged)
    if not logits().isfinite().all():
        raise SystemExit(f"the logits of {groups} are not finite")
    once = _stopwatch(lambda: logits().argmax(1), model.device)
    # A GPU's clock falls under a lasting load, which is what a server gives it.
    _repeat(once, 1, seconds)
    return [model.shape.parts * each for each in _repeat(once, _MIN_REPEATS, seconds)]


def _stopwatch(work: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Return a function that does the work, and returns its seconds."""

    def on_cpu() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    if device.type != "cuda":
        return on_cpu
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def on_gpu() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return on_gpu


def _repeat(once: Callable[[], float], at_least: int, seconds: float) -> list[float]:
    times: list[float] = []
    while len(times) < at_least or sum(times) < seconds:
        times.append(once())
    return times


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--steps", type=Path, help="a CSV of sampled steps, in place of the grid")
    parser.add_argument("--paged", action="store_true", help="use vLLM's attention, on Hopper")
    parser.add_argument("--tiny", action="store_true", help="try a tiny model, on a CPU if need be")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to repeat each step")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the steps' order")
    options = parser.parse_args(arguments)
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or options.tiny):
        parser.error("torch sees no GPU; --tiny runs without one")
    if options.paged and not (has_gpu and find_spec("vllm")):
        parser.error("--paged needs a GPU and vLLM")
    shape = TINY if options.tiny else LLAMA_70B_SHARD if options.steps else LLAMA_8B
    grid = TINY_STEPS if options.tiny else planned_steps(shape.pool_tokens)
    steps = [(step._asdict(), step.groups()) for step in grid]
    if options.steps:
        try:
            steps = read_samples(options.steps, shape.pool_tokens)
        except (OSError, KeyError, TypeError, ValueError) as error:
            parser.error(f"cannot time the steps of {options.steps}: {error!r}")
    machine = {
        "gpu": torch.cuda.get_device_name() if has_gpu else "cpu",
        "torch": torch.__version__,
        "attention": "vllm" if options.paged else "torch",
    }
    torch.manual_seed(options.seed)
    model = RandomTransformer(shape, torch.device("cuda" if has_gpu else "cpu"), torch.bfloat16)
    check_attention(model)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", newline="", buffering=1) as file:
        names = steps[0][0] | dict.fromkeys([*_FIGURES, "repeats", *machine])
        table = csv.DictWriter(file, list(names), lineterminator="\n")
        table.writeheader()
        # In a random order, a GPU that warms up cannot pass for an effect of the context.
        for row, groups in random.Random(options.seed).sample(steps, len(steps)):
            times = time_step(model, groups, options.seconds, options.paged)
            figures = {name: f"{figure(times):.6g}" for name, figure in _FIGURES.items()}
            table.writerow(row | figures | {"repeats": len(times)} | machine)
    print(f"Timed {len(steps)} steps into {options.out}")


if __name__ == "__main__":
    main()
