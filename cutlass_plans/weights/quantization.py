"""Rounds a dense matrix to FP8, or to a 4-bit format with the scale for each block that leaves the least error."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from .encoding import Encoding
from .formats import FORMATS, FP4_GROUP, INT4_GROUPS
from .weight import Weight, join_nibbles

QUANTIZABLE = ("nvfp4", "mxfp4", "int4", "fp8")

# Values that are rounded at once. On the CPU they stay in its cache; on a GPU they outlast their launches.
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 23
# What the search tries besides the maximum's own scale: neighbouring codes of the scale, or multiples of it.
E4M3_STEPS = (-2, -1, 1, 2, 3, 4, 5, 6)
_E8M0_STEPS = (-1, 1)
_INT4_LEVELS = (7.0, 7.5, 8.0, 8.5, 9.0, 9.5, 10.0, 11.0)


def quantize(weight: Tensor, format: str, *, group_size: int | None = None, search: bool = True) -> Weight:
    """`weight` [N, K] as "nvfp4", "mxfp4", symmetric "int4", or "fp8" with a scale for each row, on the same device.

    INT4's `group_size` is by default the largest of 128, 64 and 32 that divides K; -1 is a whole row. Without `search`
    a block's scale follows from its largest magnitude alone.
    """
    if not isinstance(weight, Tensor) or weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        found = f"{weight.dtype} {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"weight is {found}; expected a floating point tensor [N, K]")
    name, weight = parse_format(format), weight.detach()
    group = _group_size(name, weight.shape[1], group_size)
    least, most = map(float, torch.aminmax(weight))
    if not math.isfinite(least) or not math.isfinite(most):
        raise ValueError("weight holds NaN or infinity; expected finite values")

    if name == "fp8":
        return _fp8(weight)

    tensor_scale = nvfp4_tensor_scale(max(-least, most)) if name == "nvfp4" else 1.0
    scale_type = FORMATS[name].scale_types[0]
    (n, k), rounding = weight.shape, {"nvfp4": _nvfp4, "mxfp4": _mxfp4, "int4": _int4}[name]
    codes, scales = weight.new_empty(n, k // 2, dtype=torch.uint8), weight.new_empty(n, k // group, dtype=scale_type)
    step = max((_GPU_CHUNK if weight.is_cuda else _CPU_CHUNK) // k, 1)
    for rows in (slice(first, first + step) for first in range(0, n, step)):
        nibbles, scales[rows] = rounding((weight[rows].float() / tensor_scale).unflatten(1, (-1, group)), search)
        codes[rows] = join_nibbles(nibbles.flatten(1))
    row_scale = torch.tensor([tensor_scale], dtype=torch.float32, device=weight.device) if name == "nvfp4" else None
    return Weight(name, codes, scales, row_scale=row_scale)


def nvfp4_tensor_scale(largest: float) -> float:
    """A power of two, so that its reciprocal is exact. Block scales stay below 256, which leaves the search room."""
    return 2.0 ** max(math.frexp(largest / 6)[1] - 8, -100)


def parse_format(text: str) -> str:
    if (name := str(text).strip().lower()) not in QUANTIZABLE:
        raise ValueError(f"the format is {text!r}; expected one of {', '.join(QUANTIZABLE)}")
    return name


def largest_group(format: str, widths: Iterable[int]) -> int:
    """The largest group of `format` that divides every one of these K. FP8's is -1, a whole row."""
    if format == "fp8":
        return -1
    widths, groups = sorted(set(widths)), INT4_GROUPS if format == "int4" else (FP4_GROUP[format],)
    for group in groups:
        if all(k % group == 0 for k in widths):
            return group
    odd = next(k for k in widths if k % groups[-1])
    raise ValueError(f"K is {odd}; {format} needs a multiple of {groups[-1]}")


def round_to_e2m1(magnitudes: Tensor) -> Tensor:
    """In place: nearest, ties to even, saturating. Adding a number whose last place is E2M1's makes the adder round."""
    shifter = magnitudes.clamp_(max=6).clamp(min=1)
    shifter.view(torch.int32).bitwise_and_(0x7F800000)  # the power of two below
    return magnitudes.add_(shifter, alpha=2**22).sub_(shifter, alpha=2**22)


def encode_e2m1(magnitudes: Tensor, negative: Tensor) -> Tensor:
    """Of magnitudes that `round_to_e2m1` gave. Codes 0 to 4 count halves, 4 to 6 count ones, and 7 is 6."""
    return torch.minimum(2 * magnitudes, magnitudes + 2).clamp_(max=7).to(torch.uint8).add_(negative, alpha=8)


def _group_size(format: str, k: int, asked: int | None) -> int:
    fixed = -1 if format == "fp8" else FP4_GROUP.get(format)
    if asked is None or asked == fixed:
        return largest_group(format, [k])
    if fixed:
        raise ValueError(f"group_size is {asked!r}; that of {format} is always {fixed}")
    group = k if asked == -1 else asked
    if not isinstance(group, int) or group < 2 or group % 2 or k % group:
        raise ValueError(f"group_size is {asked!r}; expected an even divisor of K, {k}")
    Encoding.int4(group, k)
    return group


def _fp8(weight: Tensor) -> Weight:
    """A row's maximum becomes E4M3's, 448. Scales are BF16 values, which is how other libraries load them."""
    least, most = torch.aminmax(weight, dim=1, keepdim=True)
    scales = (torch.maximum(-least, most).float() / 448).clamp_(min=2.0**-126).bfloat16().float()
    codes, step = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn), max(_GPU_CHUNK // weight.shape[1], 1)
    for rows, own, out in zip(weight.split(step), scales.split(step), codes.split(step), strict=True):
        out.copy_((rows / own).clamp_(-448, 448))
    return Weight("fp8", codes, row_scale=scales.flatten())


def _nvfp4(blocks: Tensor, search: bool) -> tuple[Tensor, Tensor]:
    def value(codes: Tensor) -> Tensor:
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()

    magnitudes = blocks.abs()
    nearest = (magnitudes.amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).view(torch.uint8).int()
    candidates = (value((nearest + step).clamp_(1, 0x7E)) for step in (0, *(E4M3_STEPS if search else ())))
    scales = _least_error(magnitudes, candidates, round_to_e2m1)
    return encode_e2m1(round_to_e2m1(magnitudes / scales), blocks < 0), scales[..., 0].to(torch.float8_e4m3fn)


def _mxfp4(blocks: Tensor, search: bool) -> tuple[Tensor, Tensor]:
    magnitudes = blocks.abs()
    # E8M0 is a bare float32 exponent. The maximum's, less 2, puts it between 4 and 8.
    exponent = (magnitudes.amax(-1, keepdim=True).view(torch.int32) >> 23) - 2
    steps = (0, *(_E8M0_STEPS if search else ()))
    candidates = (((exponent + step).clamp_(1, 252) << 23).view(torch.float32) for step in steps)
    scales = _least_error(magnitudes, candidates, round_to_e2m1)
    codes = encode_e2m1(round_to_e2m1(magnitudes / scales), blocks < 0)
    return codes, (scales[..., 0].view(torch.int32) >> 23).to(torch.uint8)


def _int4(blocks: Tensor, search: bool) -> tuple[Tensor, Tensor]:
    def rounded(ratios: Tensor) -> Tensor:
        return ratios.round_().clamp_(-8, 7)

    def candidates() -> Iterator[Tensor]:
        least, most = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        peak = torch.maximum(-least, most).clamp_(min=2.0**-100)
        yield peak / 7.5
        if search:  # there is a -8 but no 8, so the scale takes the sign that makes the peak negative
            peak = torch.where(most > -least, -peak, peak)
            yield from (peak / level for level in _INT4_LEVELS)

    scales = _least_error(blocks, (scale.bfloat16().float() for scale in candidates()), rounded)
    return rounded(blocks / scales).add_(8).to(torch.uint8), scales[..., 0].bfloat16()


def _least_error(blocks: Tensor, candidates: Iterable[Tensor], rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """For each block the best of the candidates [N, blocks, 1]; of equals, the first."""

    def error(scales: Tensor) -> Tensor:
        ratios = blocks / scales  # squared in these units, tiny and huge weights neither vanish nor overflow
        return torch.linalg.vector_norm(rounded(ratios.clone()).sub_(ratios), dim=-1, keepdim=True) * scales.abs()

    best, *others = candidates
    if others:
        least = error(best)
        for scales in others:
            found = error(scales)
            best, least = torch.where(found < least, scales, best), torch.minimum(found, least)
    return best
