"""Times plans beside their peers, each result checked first."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from cutlass_plans import (
    Card,
    Choice,
    PackedWeight,
    PlanError,
    Spec,
    candidates,
    make_plan,
    matmul,
    pack,
    quantize_input,
)
from cutlass_plans.gemm import StockKernel, best_input_format, gemm_kernels, quantize_fp8, reference_matmul
from cutlass_plans.runtime.launch import device_arch, preload
from cutlass_plans.weights import Encoding
from mirgemm.profiling.errors import WrongResult
from mirgemm.profiling.gemm.operands import BF16_TOLERANCE, check, cold_copies, random_input, random_matrix, weight_in
from mirgemm.profiling.gemm.peers import Cublas, CublasFp8, Humming, Peer
from mirgemm.profiling.results import BY_FP8, CUBLAS, CUBLAS_FP8, HUMMING, OURS, OURS_APART, Product, Tile
from mirgemm.profiling.session import Session
from mirgemm.profiling.timing import Call, Replay, race
from mirgemm.profiling.workloads import Shape

# Far more tiles than contestants are timed, so each one's graph is cut to about this long, and replayed less.
TILE_GRAPH_US, TILE_REPLAYS = 1500, 3


@dataclass(frozen=True)
class ProductBenchmark:
    session: Session
    token_counts: Sequence[int]
    peers: Sequence[str]
    repeats: int
    tiles: float  # candidates are timed if they are predicted to take at most this many times the best
    stock: bool
    activations: str = "bf16"

    def compile(self, encodings: Iterable[Encoding], shapes: Sequence[Shape], formats: Sequence[str]) -> None:
        """All at once, on all cores, before any timing."""
        device, deterministic = self.session.device, self.session.results.deterministic
        if device.type != "cuda":
            return
        if "humming" in self.peers and not Humming.is_installed():
            self.session.progress("Humming is left out. To time it too: pip install humming-kernels")
        kernels = [k for encoding in encodings for k in gemm_kernels(encoding, device_arch(device), deterministic)]
        cases = product(shapes, filter(self._has_humming, formats), [self.activations])
        with ThreadPoolExecutor(1) as pool:
            ours = pool.submit(preload, kernels)
            Humming.compile(cases, self.token_counts, device)
            ours.result()

    def run(self, shape: Shape, format: str) -> Iterator[Product]:
        device, deterministic = self.session.device, self.session.results.deterministic
        dense = random_matrix(shape, device)
        weight = weight_in(format, dense)
        packed, dequantized, fp8 = (
            pack(weight, activations=self.activations),
            weight.dequantize(),
            self.activations == "fp8",
        )
        copies, label = cold_copies(packed), format + BY_FP8 * fp8
        peers: dict[str, Peer] = {}
        if "cublas" in self.peers:
            peers = {CUBLAS_FP8: CublasFp8(dense)} if fp8 else {CUBLAS: Cublas(dense)}
        if self._has_humming(format):
            peers[HUMMING] = Humming(dense, format, self.activations)

        for tokens in self.token_counts:
            x = random_input(tokens, shape.k, device)
            out, exact = x.new_empty(tokens, shape.n), x.float() @ dequantized.T
            input_format = best_input_format(packed.form, tokens, deterministic)
            if input_format == "fp8":
                exact = reference_matmul(quantize_fp8(x), packed, torch.float32)
            case = f"{shape} in {label} at {tokens} tokens"
            contestants = {name: self._theirs(f"{name}, {case}", peer, x, dense, out) for name, peer in peers.items()}
            spec = Spec(tokens, packed.form, deterministic=deterministic, input_format=input_format)
            ours = partial(self._ours, case, spec, x, copies, out, exact)
            choices = candidates(spec, Card.of(device)) if x.is_cuda else []
            contestants[OURS] = ours(choices[0] if choices else None)
            if choices and contestants[OURS]:
                contestants[OURS_APART] = ours(choices[0], dependent=False)
            us = race({name: Replay(calls, device) for name, calls in contestants.items() if calls}, self.repeats)
            tile, tiles = str(choices[0]) if choices else None, list(self._time_tiles(choices, ours))
            nbytes = packed.nbytes + x.nbytes + out.nbytes
            yield Product(str(shape), label, tokens, nbytes, 2 * tokens * shape.n * shape.k, us, tile, tiles)

    def _has_humming(self, format: str) -> bool:
        wanted = "humming" in self.peers and format in Humming.SCHEMES
        return wanted and self.session.device.type == "cuda" and Humming.is_installed()

    def _time_tiles(self, choices: Sequence[Choice], ours: Callable[[Choice], list[Call]]) -> Iterator[Tile]:
        for choice in choices:
            near_best = choice.microseconds <= self.tiles * choices[0].microseconds
            if (self.stock if isinstance(choice.tile, StockKernel) else near_best) and (calls := ours(choice)):
                most = math.ceil(TILE_GRAPH_US / choice.microseconds)
                replay = Replay(calls[:most], self.session.device, min_calls=min(most, 12))
                yield Tile(str(choice), choice.microseconds, replay.median_us(TILE_REPLAYS))

    def _ours(
        self,
        case: str,
        spec: Spec,
        x: Tensor,
        copies: Sequence[PackedWeight],
        out: Tensor,
        exact: Tensor,
        choice: Choice | None,
        dependent: bool = True,
    ) -> list[Call]:
        """The GEMM on each copy; or no calls, if it is wrong."""
        try:
            multiply: Callable[..., Tensor] = partial(matmul, deterministic=spec.deterministic)
            if choice:
                plan = make_plan(spec, x.device, choice)
                workspace = x.new_empty(plan.workspace_bytes, dtype=torch.uint8)
                multiply = partial(plan.execute, dependent=dependent, workspace=workspace)
            if x.shape[1] % 8:  # a plan takes rows that start on 16 bytes
                x = torch.nn.functional.pad(x, (0, -x.shape[1] % 8))[:, : x.shape[1]]
            if spec.input_format == "fp8" and spec.form.encoding.format != "fp8":  # Humming's time has this too
                calls: list[Call] = [partial(_quantize_and, multiply, x, copy, out) for copy in copies]
            else:
                given = quantize_input(x) if spec.input_format == "fp8" else x
                calls = [partial(multiply, given, copy, out=out) for copy in copies]
            return _checked(calls, out, exact, BF16_TOLERANCE)
        except (WrongResult, PlanError) as error:
            self.session.fail(f"{choice or OURS}, {case}: {error}")
            return []

    def _theirs(self, case: str, peer: Peer, x: Tensor, dense: Tensor, out: Tensor) -> list[Call]:
        try:
            return _checked(peer.calls(x, out), out, (x @ dense.T).float(), peer.tolerance)
        except Exception as error:  # a peer refuses a shape in any way it likes, and that is no fault of ours
            self.session.progress(f"Left out: {case}: {error!r:.400}")
            return []


def _quantize_and(multiply: Callable[..., Tensor], x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    multiply(quantize_input(x), weight, out=out)


def _checked(calls: list[Call], out: Tensor, exact: Tensor, tolerance: float) -> list[Call]:
    out.fill_(torch.nan)
    calls[-1]()
    check(out, exact, tolerance)
    return calls
