"""Small calls of the kernels that only speculation launches, for the trial of their binaries."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mirgemm.engine.kernels.accept import accept
from mirgemm.engine.kernels.blocks import BLOCK
from mirgemm.engine.kernels.policy import pack_policy
from mirgemm.engine.kernels.select import select
from mirgemm.model.decoder import Decoder
from mirgemm.model.drafters import DFlash, Drafter
from mirgemm.model.drafters.dflash import Selector
from mirgemm.model.journal import advance_states, empty_journals
from mirgemm.model.layers.projection import Projection
from mirgemm.model.trial import batch_for, empty_pages, with_few_embeddings
from mirgemm.sampling_params import SamplingParams

_BLOCKS, _DECODES = [(0, 5), (0, 3)], [(5, 6)]
_LONG_BLOCKS = [(0, 12), (0, 9)]  # enough rows for FP8 inputs
_ROWS = 8  # of the blocks
_VOCABULARY, _RANK = 2 * BLOCK + 64, 16


def exercise(decoder: Decoder, drafter: Drafter | None) -> None:
    decoder, width = with_few_embeddings(decoder), decoder.description.hidden_size
    journals, cache = empty_journals(decoder.description, _ROWS, decoder.device), _cache(decoder)
    batch = replace(batch_for(decoder, _BLOCKS), verifies=True, journals=journals)
    decoder.forward(batch, cache)
    draws = [0 if row == 2 else token for row, token in enumerate(batch.tokens.tolist()[1:])]
    kept, counts = batch.tokens.new_zeros(_ROWS), batch.tokens.new_zeros(len(_BLOCKS))
    accept(kept, counts, batch.tokens, batch.tokens.new_tensor(draws), batch.starts, 0)
    advance_states(decoder, batch, cache, kept)
    if not drafter:
        return
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(decoder.device)

    own = replace(decoder, page_groups=drafter.page_groups)
    cache, head = _cache(own), drafter.head or decoder.head
    for spans in _BLOCKS, _DECODES, _LONG_BLOCKS:
        batch = replace(batch_for(own, spans), verifies=spans is not _DECODES)
        rows = len(batch.tokens)
        drafter.absorb(decoder, batch, cache, normal(rows, len(drafter.taps) * width).bfloat16())
        if drafter.is_sequential != batch.verifies:
            drafter.forward(decoder, batch, cache, normal(rows, width).bfloat16(), normal(rows, *head.widths))
    if isinstance(drafter, DFlash) and drafter.selector:
        batch, policies = batch_for(own, _BLOCKS), (SamplingParams(temperature=row % 2) for row in range(_ROWS))
        packed = np.frombuffer(bytearray().join(pack_policy(each, 1, _VOCABULARY) for each in policies), np.int32)
        selector = Selector(4, Projection((), ()), *normal(2, _VOCABULARY, _RANK).bfloat16())
        logits, projected = normal(_ROWS, _VOCABULARY), normal(_ROWS, _RANK).bfloat16()
        table = torch.from_numpy(packed).view(_ROWS, -1).to(decoder.device)
        select(logits, table, projected, selector, batch.tokens, batch.starts, batch.tokens.new_zeros(_ROWS))


def _cache(decoder: Decoder) -> list[list[Tensor]]:
    return [[own] * group.layers for own, group in zip(empty_pages(decoder, 2), decoder.page_groups, strict=True)]
