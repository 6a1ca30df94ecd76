"""Times the fused layers against the same work done one launch at a time."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mirgemm import Linear, ProjectionPack, SwiGLU
from mirgemm.model.architectures import Description
from mirgemm.profiling.gemm.operands import check, random_input, random_matrix, weight_in
from mirgemm.profiling.results import Fusion
from mirgemm.profiling.timing import Replay, copies_to_miss_l2, race
from mirgemm.profiling.workloads import Shape


class OneByOne(nn.ModuleList):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(linear(x) for linear in self)


class UnfusedSwiGLU(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self
        return nn.functional.silu(gate(x)).mul_(up(x))


def time_fusions(
    description: Description, format: str, token_counts: Sequence[int], device: torch.device, deterministic: bool
) -> Iterator[Fusion]:
    k, attention = description.hidden_size, description.layers[0].attention
    qkv = [heads * attention.head_dim for heads in (attention.heads, attention.kv_heads, attention.kv_heads)]
    gate_up = [description.layers[0].feed_forward.width] * 2
    for name, widths in (("QKV pack", qkv), ("SwiGLU", gate_up)):
        weights = [weight_in(format, random_matrix(Shape(n, k), device)) for n in widths]
        linears = [Linear(weight, deterministic=deterministic) for weight in weights]
        modules: dict[str, nn.Module]
        if widths is qkv:
            modules = {"separate": OneByOne(linears), "fused": ProjectionPack(weights, deterministic=deterministic)}
        else:
            modules = {"separate": UnfusedSwiGLU(linears), "fused": SwiGLU(*weights, deterministic=deterministic)}
        count = copies_to_miss_l2(sum(weight.codes.nbytes for weight in weights), device)
        copies = {kind: [copy.deepcopy(module) for _ in range(count)] for kind, module in modules.items()}
        for tokens in token_counts:
            x = random_input(tokens, k, device)
            check(_joined(copies["fused"][-1](x)), _joined(copies["separate"][-1](x)))
            us = race({kind: Replay([partial(one, x) for one in each], device) for kind, each in copies.items()})
            yield Fusion(f"{name} {'+'.join(map(str, widths))}x{k}", format, tokens, us["fused"], us["separate"])


def _joined(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (result if isinstance(result, Tensor) else torch.cat(result, 1)).float()
