"""Times the fused layers against the same work done one launch at a time."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mirgemm import Linear, ProjectionPack, SwiGLU
from mirgemm.profiling.gemm.operands import check, random_input, random_matrix, weight_in
from mirgemm.profiling.results import Fusion
from mirgemm.profiling.session import Session
from mirgemm.profiling.timing import Replay, copies_to_miss_l2, race
from mirgemm.profiling.workloads import Shape

HIDDEN, QKV, GATE_UP = 4096, (4096, 1024, 1024), (14336, 14336)  # Llama-3.1-8B's


class OneByOne(nn.ModuleList):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(linear(x) for linear in self)


class UnfusedSwiGLU(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self
        return nn.functional.silu(gate(x)).mul_(up(x))


def time_fusions(session: Session, format: str, token_counts: Sequence[int], repeats: int) -> Iterator[Fusion]:
    k, device, deterministic = HIDDEN, session.device, session.results.deterministic
    for name, widths in (("QKV pack", QKV), ("SwiGLU", GATE_UP)):
        weights = [weight_in(format, random_matrix(Shape(n, k), device)) for n in widths]
        linears = [Linear(weight, deterministic=deterministic) for weight in weights]
        modules: dict[str, nn.Module]
        if widths is QKV:
            modules = {"separate": OneByOne(linears), "fused": ProjectionPack(weights, deterministic=deterministic)}
        else:
            modules = {
                "separate": UnfusedSwiGLU(linears),
                "fused": SwiGLU(weights[0], weights[1], deterministic=deterministic),
            }
        count = copies_to_miss_l2(sum(weight.codes.nbytes for weight in weights), device)
        copies = {kind: [copy.deepcopy(module) for _ in range(count)] for kind, module in modules.items()}
        for tokens in token_counts:
            x = random_input(tokens, k, device)
            check(_joined(copies["fused"][-1](x)), _joined(copies["separate"][-1](x)))
            replays = {kind: Replay([partial(one, x) for one in each], device) for kind, each in copies.items()}
            us = race(replays, repeats)
            yield Fusion(f"{name} {'+'.join(map(str, widths))}x{k}", format, tokens, us["fused"], us["separate"])


def _joined(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (result if isinstance(result, Tensor) else torch.cat(result, 1)).float()
