"""How much an engine takes on at once, and how much memory its cache gets."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch

from mirgemm.engine.shapes import MOST_GRAPHED_ROWS
from mirgemm.engine.tables import most_pages, pages_for
from mirgemm.model.architectures import Description
from mirgemm.model.cache import PAGE_TOKENS, Layout, PageGroup, Pages
from mirgemm.sampling_params import is_integer

_CPU_CACHE_BYTES = 4 << 30  # untouched pages cost nothing
_DRIVER_BYTES = 768 << 20  # for what torch does not count: loaded kernels and graphs
_MOST_PAGES = 2**31 // PAGE_TOKENS  # a slot is an int32
_STATES_OF_A_SEQUENCE = 6  # its own, and its snapshots

_MOST_VERIFIED_ROWS = 512  # beyond which a step is bound by its arithmetic, so that drafts gain nothing

_log = logging.getLogger("mirgemm")


@dataclass(frozen=True)
class Limits:
    """The arguments of `LLM` with these names."""

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9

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


class Reserve(NamedTuple):
    """What speculation adds to a step."""

    drafts: int = 0  # of one sequence
    features: int = 0  # BF16 values of each row, for a drafter
    journal: int = 0  # bytes of each row of a round, for recurrent states


_NO_RESERVE = Reserve()


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    sequences: int  # of one step
    rows: int  # of one step
    draws: int  # of one step
    layout: Layout
    slabs: int
    page_limit: int | None  # of keys and values, that sequences may hold in any one group

    @property
    def cache_bytes(self) -> int:
        return self.slabs * self.layout.slab_bytes


def size_capacity(
    limits: Limits,
    description: Description,
    groups: Sequence[PageGroup],
    weight_bytes: int,
    device: torch.device,
    reserve: Reserve = _NO_RESERVE,
) -> Capacity:
    spare = _spare_bytes(limits, weight_bytes, device) if device.type == "cuda" else None
    capacity = _fit_capacity(limits, description, groups, spare, reserve)
    if not limits.kv_cache_tokens and capacity.context < (limits.max_model_len or description.max_positions):
        message = "The KV cache has room for %d of the model's %d positions."
        _log.warning(message, capacity.context, description.max_positions)
    return capacity


def default_capacity(
    description: Description,
    groups: Sequence[PageGroup],
    weight_bytes: int,
    card_bytes: int,
    reserve: Reserve = _NO_RESERVE,
) -> Capacity:
    """What `LLM` would have at its default settings on an idle card. It needs no GPU."""
    limits = Limits()
    spare = int(limits.gpu_memory_utilization * card_bytes) - weight_bytes - _DRIVER_BYTES
    return _fit_capacity(limits, description, groups, spare, reserve)


def _fit_capacity(
    limits: Limits, description: Description, groups: Sequence[PageGroup], spare_bytes: int | None, reserve: Reserve
) -> Capacity:
    """`spare_bytes` is what a GPU has for the cache and the activations, or None on the CPU."""
    layout, context = Layout(groups), int(limits.max_model_len or description.max_positions)
    sequences = int(min(limits.max_num_seqs, limits.max_num_batched_tokens))
    rows = int(min(limits.max_num_batched_tokens, sequences * context))
    draws = max(sequences, min(sequences * (1 + reserve.drafts), rows, _MOST_VERIFIED_ROWS))
    working = _working_bytes(description, draws, rows) + rows * reserve.features * torch.bfloat16.itemsize
    working += draws * reserve.journal
    budget = _CPU_CACHE_BYTES if spare_bytes is None else spare_bytes - working
    affordable = max(budget, 0) // layout.slab_bytes

    def slabs_for(pages: Callable[[int | None], int], states: int) -> int:
        kinds = (group.kind for group in groups)
        return layout.slabs_for([pages(kind.window) if isinstance(kind, Pages) else states for kind in kinds])

    def slabs_of_one(tokens: int) -> int:
        """A sequence may read one state and write another."""
        return slabs_for(lambda window: most_pages(tokens, window, rows), states=2)

    def useful_pages(window: int | None) -> int:
        """Twice what the most sequences of the greatest length hold, which leaves some for the prefix cache."""
        return 2 * (sequences * most_pages(context, window, PAGE_TOKENS) + (pages_for(rows) if window else 0))

    page_limit = pages_for(int(limits.kv_cache_tokens)) if limits.kv_cache_tokens else None
    if limit := page_limit:
        # States come on top of the tokens that were asked for, as far as the memory goes.
        least, most = (
            slabs_for(lambda window: min(limit, useful_pages(window)) if window else limit, states)
            for states in (2, 2 * min(sequences, limit))
        )
        slabs, context = max(least, min(most, affordable)), min(context, limit * PAGE_TOKENS)
    else:
        slabs = min(affordable, slabs_for(useful_pages, _STATES_OF_A_SEQUENCE * sequences))
    slabs = min(slabs, _MOST_PAGES // max(layout.strides))
    if (needed := slabs_of_one(limits.max_model_len or 1)) > slabs:
        raise ValueError(
            f"There is not enough memory for the KV cache: {needed * layout.slab_bytes / 2**30:.2f} GiB are "
            f"needed and {max(budget, 0) / 2**30:.2f} are left. Lower max_model_len or max_num_batched_tokens, "
            "raise gpu_memory_utilization, or set kv_cache_tokens."
        )
    context = bisect_right(range(1, context + 1), slabs, key=slabs_of_one)
    return Capacity(context, sequences, rows, draws, layout, slabs, page_limit)


def _spare_bytes(limits: Limits, weight_bytes: int, device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(int(limits.gpu_memory_utilization * total) - weight_bytes, free) - _DRIVER_BYTES


def _working_bytes(description: Description, draws: int, rows: int) -> int:
    """A step's activations and logits, from the shapes: a trial run would delay start-up."""
    logits = 4 * draws * description.vocab_size * torch.float32.itemsize  # with copies for scoring and filtering
    rows += min(rows, 2 * MOST_GRAPHED_ROWS)  # graphs have a pool of their own
    activations = rows * description.activation_width * torch.bfloat16.itemsize
    return 2 * activations + logits  # twice, as the allocator keeps blocks by size
