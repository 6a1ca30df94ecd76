"""Times plans beside their peers, each result checked first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from cutlass_plans.launch import device_arch, preload
from cutlass_plans.product import gemm_kernels, matmul
from cutlass_plans.packing import PackedWeight, pack
from cutlass_plans.plan import Spec, make_plan
from cutlass_plans.selection import Card, Choice, candidates
from cutlass_plans.weight import Weight
from mirgemm.profiling.errors import WrongResult
from mirgemm.profiling.gemm.operands import BF16_TOLERANCE, check, random_input, random_matrix, weight_in
from mirgemm.profiling.gemm.peers import Cublas, Humming, Peer
from mirgemm.profiling.results import CUBLAS, HUMMING, OURS, OURS_APART, Product, Tile
from mirgemm.profiling.timing import Call, Replay, copies_to_miss_l2, race
from mirgemm.profiling.workloads import Shape

# Far more tiles than contestants are timed, so each gets about this long a graph and three or more replays of it.
TILE_GRAPH_US, TILE_PATIENCE_US = 1000, 2000


@dataclass
class _Operands:
    shape: Shape
    dense: Tensor
    weight: Weight
    humming: Humming | None


@dataclass
class ProductBenchmark:
    device: torch.device
    token_counts: Sequence[int]
    deterministic: bool = False
    peers: Sequence[str] = ("cublas", "humming")
    tiles: int | None = 0  # how many of the best predicted tiles to time; None is all
    failures: list[str] = field(default_factory=list)

    def run(self, shapes: Sequence[Shape], format: str) -> Iterator[Product]:
        waiting = [self._operands(shape, format) for shape in shapes]
        if self.device.type == "cuda":
            arch, encodings = device_arch(self.device), {operands.weight.encoding for operands in waiting}
            preload(kernel for encoding in encodings for kernel in gemm_kernels(encoding, arch, self.deterministic))
            Humming.compile_together((operands.humming for operands in waiting if operands.humming), self.token_counts)
        while waiting:  # each shape's copies are freed before the next one's are made
            yield from self._products(waiting.pop(0), format)

    def _operands(self, shape: Shape, format: str) -> _Operands:
        dense = random_matrix(shape, self.device)
        weight, humming = weight_in(format, dense), None
        if "humming" in self.peers and format in Humming.SCHEMES and dense.is_cuda and find_spec("humming"):
            try:
                humming = Humming(dense, format, weight.group_size)
            except (AssertionError, ValueError, RuntimeError) as error:
                self.failures.append(f"{HUMMING} cannot run {shape} in {format}: {error!r}")
        return _Operands(shape, dense, weight, humming)

    def _products(self, operands: _Operands, format: str) -> Iterator[Product]:
        shape, packed = operands.shape, pack(operands.weight)
        copies = [_clone(packed) for _ in range(copies_to_miss_l2(packed.nbytes, self.device))]
        peers: dict[str, Peer] = {CUBLAS: Cublas(operands.dense)} if "cublas" in self.peers else {}
        if operands.humming:
            peers[HUMMING] = operands.humming
        dequantized = operands.weight.dequantize()

        for tokens in self.token_counts:
            x = random_input(tokens, shape.k, self.device)
            out = x.new_empty(tokens, shape.n)
            exact = x.float() @ dequantized.T
            unquantized = (x @ operands.dense.T).float() if peers else exact
            checked = partial(self._checked, f"{shape} in {format} at {tokens} tokens", out)

            replays = {
                name: checked(name, partial(peer.calls, x, out), unquantized, peer.tolerance)
                for name, peer in peers.items()
            }
            tile, tiles = None, []
            if self.device.type == "cpu":
                multiply = partial(matmul, x, out=out, deterministic=self.deterministic)
                replays[OURS] = checked(OURS, lambda f=multiply: [partial(f, copy) for copy in copies], exact)
            else:
                spec = Spec(tokens, packed.form, deterministic=self.deterministic)
                choices = candidates(spec, Card.of(self.device))
                ours = partial(self._plan_calls, spec, x, copies, out)
                tile = str(choices[0])
                replays[OURS] = checked(f"{OURS} ({tile})", partial(ours, None, dependent=True), exact)
                if replays[OURS]:
                    replays[OURS_APART] = checked(OURS_APART, partial(ours, None, dependent=False), exact)
            us = race({name: Replay(calls, self.device) for name, calls in replays.items() if calls})

            for choice in choices[: self.tiles] if tile else ():
                if calls := checked(f"{OURS} ({choice})", partial(ours, choice, dependent=True), exact):
                    replay = Replay(calls, self.device, min_calls=min(12, 1 + int(TILE_GRAPH_US / choice.microseconds)))
                    tiles.append(Tile(str(choice), choice.microseconds, replay.median_us(TILE_PATIENCE_US)))

            nbytes = packed.nbytes + x.nbytes + out.nbytes
            yield Product(str(shape), format, tokens, nbytes, 2 * tokens * shape.n * shape.k, us, tile, tiles)

    def _plan_calls(
        self, spec: Spec, x: Tensor, copies: Sequence[PackedWeight], out: Tensor, choice: Choice | None, dependent: bool
    ) -> list[Call]:
        plan = make_plan(spec, self.device, choice)
        return [partial(plan.execute, x, copy, out, dependent=dependent) for copy in copies]

    def _checked(
        self,
        case: str,
        out: Tensor,
        name: str,
        make_calls: Callable[[], list[Call]],
        exact: Tensor,
        tolerance: float = BF16_TOLERANCE,
    ) -> list[Call]:
        """The calls if they give the right result. Otherwise none, so that the rest of the table is still measured."""
        try:
            calls = make_calls()
            out.fill_(torch.nan)
            calls[-1]()
            check(out, exact, tolerance)
        except (WrongResult, AssertionError) as error:  # Humming refuses a shape by assertion
            self.failures.append(f"{name}, {case}: {error}")
            return []
        return calls


def _clone(packed: PackedWeight) -> PackedWeight:
    return replace(packed, codes=packed.codes.clone(), scales=None if packed.scales is None else packed.scales.clone())
