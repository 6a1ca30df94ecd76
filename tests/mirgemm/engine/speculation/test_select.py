from contextlib import nullcontext

import numpy as np
import torch
from triton_interpreter import interpreted

from mirgemm import SamplingParams
from mirgemm.engine.kernels.blocks import BLOCK
from mirgemm.engine.kernels.policy import POLICY, pack_policy
from mirgemm.engine.kernels.select import select
from mirgemm.model.drafters.dflash import Selector


def test_the_choice_has_the_noise_of_a_draw_from_the_whole_vocabulary(device):
    rows, vocab_size, rank = 10, 3 * BLOCK - 5, 300
    packed = (pack_policy(SamplingParams(temperature=0 if row < 3 else 3), 5, vocab_size) for row in range(rows))
    policies = np.frombuffer(bytearray().join(packed), POLICY)
    policies["position"] = range(rows)
    selector = Selector(5, None, *(torch.randn(2, vocab_size, rank) / 4).bfloat16().to(device))
    tokens, starts = (torch.tensor(each, dtype=torch.int32, device=device) for each in (range(rows), [0, 3, rows]))
    logits, projected = torch.randn(rows, vocab_size).to(device), torch.randn(rows, 320).bfloat16().to(device)
    arguments = logits, torch.from_numpy(policies.view(np.int32)).view(rows, -1).to(device), projected, selector
    got, want = tokens.new_zeros(2, rows)
    with interpreted() if device == "cpu" else nullcontext():
        select(*arguments, tokens, starts, got)
    select.reference(*arguments, tokens, starts, want)
    assert torch.equal(got, want) and (got != logits.argmax(1)).sum() > 4
