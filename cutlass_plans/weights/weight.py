"""A weight matrix as its format defines it, free of any quantizer's conventions and any kernel's layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .encoding import Encoding, ZeroPoints, ceil_div
from .formats import FORMATS, FP4_GROUP

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; bit 3 is the sign
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # column n % 8 is this nibble of its int32


def split_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [..., n] -> [..., 2n], the low nibble first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `split_nibbles`."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def decode_e2m1(codes: Tensor) -> Tensor:
    return torch.tensor(E2M1 + tuple(-value for value in E2M1), dtype=torch.float32, device=codes.device)[codes.int()]


def decode_e8m0(exponents: Tensor) -> Tensor:
    """2^(byte - 127), written as a float64's exponent. On a GPU `torch.exp2` would start a compiler."""
    return ((exponents.long() + 1023 - 127) << 52).view(torch.float64).float()


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """An [N, K] matrix: `W[n, k] = (code[n, k] - zeros[n, group]) * scales[n, group] * row_scale[n]`.

    | format    | codes                 | scales                                  |
    |-----------|-----------------------|-----------------------------------------|
    | bf16      | bfloat16 [N, K]       |                                         |
    | fp8       | float8_e4m3fn [N, K]  |                                         |
    | fp8_block | float8_e4m3fn [N, K]  | float32 or bfloat16 [N, ceil(K / 128)]  |
    | nvfp4     | uint8 [N, K/2], E2M1  | float8_e4m3fn [N, K/16]                 |
    | mxfp4     | uint8 [N, K/2], E2M1  | uint8 [N, K/32], 2^(byte - 127)         |
    | int4      | uint8 [N, K/2], 0..15 | any float [N, groups]                   |

    A byte holds the even k in its low nibble.
    """

    format: str
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None  # INT4 only: uint8 or float, shaped like the scales. None means 8.
    row_scale: Tensor | None = None  # float32, one for the tensor or [N]
    input_scale: float | None = None  # the static scale of NVFP4 activations
    group_index: Tensor | None = None  # INT4 act-order: the group of each k
    group: int | None = None  # INT4 only: the size of the groups, if the last one is short

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}; expected one of {', '.join(FORMATS)}")
        code_type = FORMATS[self.format].code_type
        if self.codes.dtype != code_type or self.codes.dim() != 2 or not self.codes.numel():
            raise ValueError(f"{self.format} codes are {_describe(self.codes)}; expected a matrix of {code_type}")
        if self.row_scale is not None and self.row_scale.numel() not in (1, self.shape[0]):
            raise ValueError(f"row_scale is {_describe(self.row_scale)}; expected 1 or {self.shape[0]} values")
        if self.format != "int4" and (self.zeros is not None or self.group_index is not None or self.group):
            raise ValueError(f"a {self.format} weight has zeros, group_index or group; only int4 has them")
        if FORMATS[self.format].scale_types:
            self._check_groups()
        elif self.scales is not None:
            raise ValueError(f"a {self.format} weight has scales; expected row_scale alone")

    def _check_groups(self) -> None:
        (n, k), scales, types = self.shape, self.scales, FORMATS[self.format].scale_types
        if scales is None or scales.dtype not in types or scales.dim() != 2 or len(scales) != n or not scales.numel():
            raise ValueError(f"{self.format} scales are {_describe(scales)}; expected {n} rows of {types[0]}")
        group, stated = self.group_size, self.group or FORMATS[self.format].group
        may_end_short = stated and self.format not in FP4_GROUP
        if ceil_div(k, group) != scales.shape[1] or (k % group and not may_end_short):
            expected = f"{'groups' if may_end_short else 'whole groups'} of {stated or 'equal size'}"
            raise ValueError(f"scales are {_describe(scales)} for K = {k}; expected {expected}")
        if self.zeros is not None and self.zeros.shape != scales.shape:
            raise ValueError(f"zeros are {_describe(self.zeros)}; expected the scales' shape, {list(scales.shape)}")
        if self.format == "int4":
            Encoding.int4(group, k)
        if self.group_index is not None:
            in_order = torch.arange(k, device=self.group_index.device) // group
            if not torch.equal(self.group_index.sort().values.long(), in_order):
                raise ValueError(f"group_index must give each of the {scales.shape[1]} groups {group} inputs")

    @staticmethod
    def dense(matrix: Tensor) -> "Weight":
        """A plain [N, K] tensor, rounded to BF16. One that is BF16 already is not copied."""
        if not matrix.is_floating_point():
            raise ValueError(f"the weight is {_describe(matrix)}; expected floating point values")
        return Weight("bf16", matrix.detach().bfloat16())

    @staticmethod
    def from_awq(qweight: Tensor, scales: Tensor, zeros: Tensor, *, group: int | None = None) -> "Weight":
        """AWQ's GEMM layout: int32 [K, N/8] codes, [K/G, N] scales, and zeros packed alike or as floats [K/G, N]."""
        if scales.dim() != 2:
            raise ValueError(f"scales are {_describe(scales)}; expected [K/G, N]")
        codes = _unpack_awq("qweight", qweight)
        if len(codes) % 2:
            raise ValueError(f"qweight is {_describe(qweight)}; expected an even K")
        zeros = zeros if zeros.is_floating_point() else _unpack_awq("zeros", zeros)
        codes = join_nibbles(codes.T).contiguous()
        return Weight("int4", codes, scales.T.contiguous(), zeros.t().contiguous(), group=group)

    @property
    def shape(self) -> tuple[int, int]:
        n, columns = self.codes.shape
        return n, columns * (2 if FORMATS[self.format].code_bits == 4 else 1)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def group_size(self) -> int:
        """The inputs that share a scale."""
        groups = 1 if self.scales is None else self.scales.shape[1]
        return self.group or FORMATS[self.format].group or ceil_div(self.shape[1], groups)

    @property
    def encoding(self) -> Encoding:
        if self.format != "int4":
            return Encoding(self.format)
        zero_points: ZeroPoints = "none"
        if self.zeros is not None:
            zero_points = "float" if self.zeros.is_floating_point() else "integer"
        return Encoding.int4(self.group_size, self.shape[1], zero_points)

    def dequantize(self) -> Tensor:
        """The float32 [N, K] matrix."""
        match FORMATS[self.format].element:
            case "e2m1":
                values = decode_e2m1(split_nibbles(self.codes))
            case "u4":
                zeros = 8 if self.zeros is None else self._spread(self.zeros.float())
                values = split_nibbles(self.codes).float() - zeros
            case _:
                values = self.codes.float()
        if (scales := self.scales) is not None:
            values *= self._spread(decode_e8m0(scales) if scales.dtype == torch.uint8 else scales.float())
        return values if self.row_scale is None else values * self.row_scale.float().reshape(-1, 1)

    def _spread(self, by_group: Tensor) -> Tensor:
        if self.group_index is None:
            return by_group.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]
        return by_group[:, self.group_index.long()]

    def to(self, device: torch.device | str) -> "Weight":
        return self._map(lambda tensor: tensor.to(device), "codes", "scales", "zeros", "row_scale", "group_index")

    def rows(self, index: slice | Tensor) -> "Weight":
        """Some of the outputs."""
        by_row = ["row_scale"] if self.row_scale is not None and self.row_scale.numel() > 1 else []
        return self._map(lambda tensor: tensor[index], "codes", "scales", "zeros", *by_row)

    def sorted_by_group(self) -> tuple["Weight", Tensor | None]:
        """The weight with each group's inputs side by side, and the `order` such that it multiplies `x[:, order]`."""
        if self.group_index is None:
            return self, None
        if (self.group_index.diff() >= 0).all():
            return replace(self, group_index=None), None
        order = self.group_index.argsort(stable=True)
        return replace(self, codes=join_nibbles(split_nibbles(self.codes)[:, order]), group_index=None), order

    def _map(self, change: Callable[[Tensor], Tensor], *names: str) -> "Weight":
        present = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return replace(self, **{name: change(tensor) for name, tensor in present.items()})  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Weight({self.encoding.name}, {list(self.shape)}, {self.device})"


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One weight with the outputs of them all. They have one format, group size and set of tensors."""
    first = weights[0]
    by_row = {name: [getattr(each, name) for each in weights] for name in ("codes", "scales", "zeros", "row_scale")}
    if first.row_scale is not None:
        by_row["row_scale"] = [
            s.flatten().expand(len(w.codes)) for s, w in zip(by_row["row_scale"], weights, strict=True)
        ]
    joined = {name: torch.cat(tensors) for name, tensors in by_row.items() if tensors[0] is not None}
    return replace(first, **joined)  # type: ignore[arg-type]


def _unpack_awq(name: str, words: Tensor) -> Tensor:
    if words.dtype != torch.int32 or words.dim() != 2:
        raise ValueError(f"{name} is {_describe(words)}; expected a matrix of torch.int32")
    nibbles = split_nibbles(words.contiguous().view(torch.uint8))
    return nibbles.unflatten(1, (-1, 8))[..., list(AWQ_NIBBLES)].flatten(1)


def _describe(tensor: Tensor | None) -> str:
    return "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
