"""Plays a weightless engine's memory, on the GPU and the CPU, and checks all that a request reads.

A token's *word* depends on its whole prefix. An attention block has a word for each token, and a
state's block that of the last token which went into it.
"""

from collections import Counter

import numpy as np

from wakman.vllm.layouts import group_of

_WEIGHTS = np.random.default_rng(0).integers(1, 2**40, 2**16)


class Contents:
    def __init__(self, vllm):
        self.groups = list(map(group_of, vllm.cache_manager.coordinator.single_type_managers))
        size = max(group.block_size for group in self.groups)
        self.memory = np.zeros((vllm.cache_manager.block_pool.num_gpu_blocks, size), np.int64)
        self.requests, self.counts = {}, Counter()
        self.cpu, self.jobs, self.heeds_fences = {}, {}, True
        self._executor, self._execute = vllm.executor, vllm.executor.execute_model
        vllm.executor.execute_model = self.execute

    def execute(self, step, **options):
        chunks = list(self._chunks(step))
        if orders := step.kv_connector_metadata:
            self.jobs |= {job: (each, True) for job, each in orders.store_jobs.items()}
            self.jobs |= {job: (each, False) for job, each in orders.load_jobs.items()}
            awaited = self.jobs.keys() & (orders.jobs_to_flush or ())
            self.counts["fences"] += bool(awaited)
            self._copy(awaited if self.heeds_fences else ())
        # Within a step, attention sees what others write. A state must be there beforehand.
        for kinds, action in (
            (["state"], self._read),
            (["state", "full", "window"], self._write),
            (["full", "window"], self._read),
        ):
            for words, tables, start, end in chunks:
                for group, table in zip(self.groups, tables, strict=True):
                    if group.kind in kinds:
                        action(group, np.array(table), words, start, end)
        self._save_checkpoints(step, dict(zip(step.num_scheduled_tokens, chunks, strict=True)))
        result = self._execute(step, **options)
        if orders and (
            report := self._executor._output.kv_connector_output.kv_connector_worker_meta
        ):
            self._copy(report.completed_jobs)
        return result

    def _save_checkpoints(self, step, chunks):
        """A vLLM that does not detach checkpoints has them in the tables, which `_write` fills."""
        for saved in (getattr(step, "mamba_prefill_checkpoints", None) or {}).values():
            for name, (offset, block) in saved.items():
                words, _, start, _ = chunks[name]
                self.memory[block, 0] = words[start + offset - 1]

    def _copy(self, jobs):
        """A copy moves its bytes at the last moment."""
        for job, is_store in (self.jobs.pop(number) for number in jobs if number in self.jobs):
            for source, target in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                if is_store:
                    self.cpu[target] = self.memory[source].copy()
                else:
                    self.memory[target] = self.cpu[source]
            self.counts["loads"] += not is_store

    def _chunks(self, step):
        starts, running = {}, step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:
            reply = new.sampling_params.extra_args["wakman"].reply
            tokens = np.array([*new.prompt_token_ids, *reply, 0, 0])
            words = np.cumsum((tokens + 1) * _WEIGHTS[: len(tokens)])
            self.requests[new.req_id] = words, list(map(list, new.block_ids))
            starts[new.req_id] = new.num_computed_tokens
            self.counts["hits"] += new.num_computed_tokens > 0
        rows = zip(running.req_ids, running.new_block_ids, running.num_computed_tokens, strict=True)
        for name, added, start in rows:
            for table, blocks in zip(self.requests[name][1], added or (), strict=False):
                table += blocks
            starts[name] = start
        for name, count in step.num_scheduled_tokens.items():
            yield *self.requests[name], starts[name], starts[name] + count

    def _read(self, group, table, words, start, end):
        reach = {"full": start, "window": group.window_tokens - 1, "state": 1}[group.kind]
        places, size = np.arange(max(start - reach, 0), start), group.block_size
        found = self.memory[table[places // size], places % size * (group.kind != "state")]
        self.counts["read"] += len(places) > 0
        self.counts["wrong"] += np.any(found != words[places])

    def _write(self, group, table, words, start, end):
        places, size = np.arange(start, end), group.block_size
        if group.kind == "state":  # At the chunk's end, and at each boundary that has a block.
            places = places[(places % size == size - 1) | (places == end - 1)]
        blocks = table[places // size]
        self.memory[blocks, places % size * (group.kind != "state")] = words[places]
        self.memory[0] = 0
