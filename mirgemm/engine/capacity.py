"""How much an engine takes on at once, and how its memory is divided into pages."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch

from mirgemm.engine.pages import most_pages, pages_for
from mirgemm.model.architectures import Description
from mirgemm.model.cache import PAGE_TOKENS, PageGroup
from mirgemm.sampling_params import is_integer

_CPU_CACHE_BYTES = 4 << 30  # untouched pages cost nothing
_DRIVER_BYTES = 768 << 20  # for what torch does not count: loaded kernels and graphs
_MOST_PAGES = 2**31 // PAGE_TOKENS  # a slot is an int32

_log = logging.getLogger("mirgemm")


@dataclass(frozen=True)
class Limits:
    """The arguments of `LLM` with these names."""

    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None
    gpu_memory_utilization: float

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
            value, optional = getattr(self, name), name in ("max_model_len", "kv_cache_tokens")
            if not (value is None and optional) and not (is_integer(value) and value > 0):
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        share = self.gpu_memory_utilization
        if not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")

    def check_fits(self, description: Description) -> None:
        if (self.max_model_len or 0) > description.max_positions:
            raise ValueError(
                f"max_model_len is {self.max_model_len}, but the model has only {description.max_positions} positions."
            )
        if self.kv_cache_tokens and (self.max_model_len or 0) > pages_for(self.kv_cache_tokens) * PAGE_TOKENS:
            raise ValueError(
                f"kv_cache_tokens is {self.kv_cache_tokens}, too few for one sequence of max_model_len "
                f"{self.max_model_len}."
            )


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    sequences: int  # of one step
    rows: int  # of one step
    pages: tuple[int, ...]  # for each page group


def size_capacity(
    limits: Limits, description: Description, groups: Sequence[PageGroup], weight_bytes: int, device: torch.device
) -> Capacity:
    context = int(limits.max_model_len or description.max_positions)
    sequences = int(min(limits.max_num_seqs, limits.max_num_batched_tokens))
    rows = int(min(limits.max_num_batched_tokens, sequences * context))

    def page_counts(pages: int) -> tuple[int, ...]:
        """A window needs few pages however long the sequences are. Twice that leaves some for the prefix cache."""
        return tuple(
            pages
            if group.kind.window is None
            else min(pages, 2 * (sequences * most_pages(context, group.kind.window, PAGE_TOKENS) + pages_for(rows)))
            for group in groups
        )

    def cache_bytes(pages: int) -> int:
        return sum(
            count * group.layers * group.kind.nbytes for count, group in zip(page_counts(pages), groups, strict=True)
        )

    if limits.kv_cache_tokens:
        pages = min(pages_for(int(limits.kv_cache_tokens)), _MOST_PAGES)
    else:
        budget = _CPU_CACHE_BYTES
        if device.type == "cuda":
            budget = _spare_bytes(limits, weight_bytes, device) - _working_bytes(description, sequences, rows)
        useful = min(2 * sequences * pages_for(context), _MOST_PAGES)
        pages = bisect_right(range(1, useful + 1), budget, key=cache_bytes)
        least = pages_for(limits.max_model_len or 1)
        if pages < least:
            raise ValueError(
                f"There is not enough memory on {device} for the KV cache: {cache_bytes(least) / 2**30:.2f} GiB are "
                f"needed and {max(budget, 0) / 2**30:.2f} are left. Lower max_model_len or max_num_batched_tokens, "
                "raise gpu_memory_utilization, or set kv_cache_tokens."
            )
        if pages * PAGE_TOKENS < context:
            _log.warning("The KV cache has room for %d of the model's %d positions.", pages * PAGE_TOKENS, context)
    return Capacity(min(context, pages * PAGE_TOKENS), sequences, rows, page_counts(pages))


def _spare_bytes(limits: Limits, weight_bytes: int, device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(int(limits.gpu_memory_utilization * total) - weight_bytes, free) - _DRIVER_BYTES


def _working_bytes(description: Description, sequences: int, rows: int) -> int:
    """A step's activations and logits, from the shapes: a trial run would delay start-up."""

    def row_features(index: int) -> int:
        attention, feed_forward = description.layers[index].attention, description.layers[index].feed_forward
        copies = feed_forward.routing.top_k if feed_forward.routing else 1
        return max(
            2 * (attention.heads + attention.kv_heads) * attention.head_dim,
            copies * (feed_forward.width + 3 * description.hidden_size),
        )

    features = 2 * description.hidden_size + max(map(row_features, range(len(description.layers))))
    logits = 4 * sequences * description.vocab_size * torch.float32.itemsize  # with copies for scoring and filtering
    return 2 * rows * features * torch.bfloat16.itemsize + logits  # twice, as the allocator keeps blocks by size
