"""Results as tables, which the terminal and the HTML page both show."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import TypeVar

from mirgemm.profiling.results import (
    CUBLAS,
    CUBLAS_FP8,
    HUMMING,
    OURS,
    OURS_APART,
    Fusion,
    HostCost,
    Machine,
    ModelRun,
    Product,
    Results,
    Timeline,
)
from mirgemm.profiling.timeline import Charge, repeated_block

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

NAME_WIDTH = 72
_ATTENTION = re.compile("atten|merge_lanes")  # in the names of the kernels that read the KV cache


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # the first columns are words, and the rest figures

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = [
            "  ".join(f"{cell:{'<' if i < self.labels else '>'}{widths[i]}}" for i, cell in enumerate(line)).rstrip()
            for line in lines
        ]
        return "\n".join([self.title, *aligned]) + "\n"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def short(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else name[: NAME_WIDTH - 3] + "..."


def describe_machine(machine: Machine) -> str:
    return (
        f"{machine.device}, torch {machine.torch}: reads {machine.bytes_per_second / 1e12:.3g} TB/s, "
        f"multiplies BF16 at {machine.flops_per_second / 1e12:.3g} TFLOP/s"
    )


def all_tables(results: Results) -> Iterator[Table]:
    for products in grouped(results.products, lambda product: product.format).values():
        yield from product_tables(products, results.machine)
    if results.fusions:
        yield fusion_table(results.fusions)
    if results.host_costs:
        yield host_table(results.host_costs)
    for run in results.models:
        yield from model_tables(run, results.machine)
        for timeline in run.timelines:
            yield from charge_tables(timeline.workload, timeline.charges)


def product_tables(products: Sequence[Product], machine: Machine) -> Iterator[Table]:
    """Of one format."""
    format, machine = products[0].format, products[0].on(machine)
    by_tokens = grouped(products, lambda product: product.tokens)
    columns = [f"{tokens:,}" for tokens in by_tokens]

    rows = []
    for shape, of_shape in grouped(products, lambda product: product.shape).items():
        times = {p.tokens: p.us | {"limit": machine.least_seconds(p.nbytes, p.flops) * 1e6} for p in of_shape}
        for name in (CUBLAS, CUBLAS_FP8, HUMMING, OURS, OURS_APART, "limit"):
            cells = [times.get(tokens, {}).get(name) for tokens in by_tokens]
            if any(cells):
                rows.append([shape, name, *(f"{us:.1f}" if us else "-" for us in cells)])
                shape = ""
    yield Table(f"{format}: microseconds by token count", ["shape", "kernel", *columns], rows, labels=2)

    rows = []
    for peer in (HUMMING, CUBLAS, CUBLAS_FP8):
        for ours, label, combine in (
            (OURS, "geometric mean", geometric_mean),
            (OURS_APART, "the same, no overlap", geometric_mean),
            (OURS, "worst shape", min),
        ):
            ratios = [speedups(column, peer, ours) for column in by_tokens.values()]
            if any(ratios):
                rows.append([peer, label, *(f"{combine(column):.2f}" if column else "-" for column in ratios)])
    if rows:
        yield Table(f"{format}: the peer's time over ours", ["peer", "", *columns], rows, labels=2)

    if any(product.tiles for product in products):
        yield _tile_table(products)


def speedups(products: Sequence[Product], peer: str, ours: str = OURS) -> list[float]:
    """Empty unless every GEMM has both times: a mean over fewer shapes would mislead."""
    if not all(product.us.get(peer) and product.us.get(ours) for product in products):
        return []
    return [product.us[peer] / product.us[ours] for product in products]


def _tile_table(products: Sequence[Product]) -> Table:
    rows = []
    for product in products:
        for index, tile in enumerate(product.tiles):
            case = [product.shape, f"{product.tokens:,}"] if index == 0 else ["", ""]
            over_best = tile.us / min(other.us for other in product.tiles)
            rows.append([*case, tile.name, f"{tile.predicted_us:.1f}", f"{tile.us:.1f}", f"{over_best:.2f}"])
    header = ["shape", "tokens", "tile", "predicted", "measured", "over best"]
    return Table(f"{products[0].format}: candidate tiles in microseconds, the chosen one first", header, rows, labels=3)


def fusion_table(fusions: Sequence[Fusion]) -> Table:
    rows = []
    for each in fusions:
        times = f"{each.separate_us:.1f}", f"{each.fused_us:.1f}", f"{each.separate_us / each.fused_us:.2f}"
        rows.append([each.layer, each.format, f"{each.tokens:,}", *times])
    header = ["layer", "format", "tokens", "one by one", "fused", "speed-up"]
    return Table("Fused layers, in microseconds", header, rows, labels=2)


def host_table(costs: Sequence[HostCost]) -> Table:
    rows = [[c.layer, c.format, f"{c.peer_us:.1f}", f"{c.us:.1f}", f"{c.us / c.peer_us:.2f}"] for c in costs]
    header = ["layer", "format", "F.linear", OURS, "ratio"]
    return Table("The host's time for an eager call, in microseconds", header, rows, labels=2)


def model_tables(run: ModelRun, machine: Machine) -> Iterator[Table]:
    name = f"{run.model} in {run.format}"
    if run.rates:
        rows = [
            [r.workload, f"{r.tokens_per_second:,.0f}", f"{r.limit:,.0f}", f"{r.tokens_per_second / r.limit:.0%}"]
            for r in run.rates
        ]
        yield Table(f"{name}: tokens a second", ["workload", "measured", "limit", "share"], rows)
    if run.figures:
        yield Table(f"{name}: traffic", ["workload", "measured"], [[each.workload, str(each)] for each in run.figures])
    if memory := run.memory:
        sizes = {"checkpoint": memory.checkpoint_bytes, "loaded": memory.weight_bytes, "peak": memory.peak_bytes}
        rows = [
            [what, f"{size / 1e9:.3f}", f"{size / memory.checkpoint_bytes:.3f}"] for what, size in sizes.items() if size
        ]
        yield Table(f"{name}: GPU memory for weights", ["", "GB", "over the checkpoint"], rows)
    if run.timelines:
        header = ["workload", "untraced", "host busy", "traced", "GPU idle", "attention", "KV read at"]
        rows = [_timeline_row(timeline, machine) for timeline in run.timelines]
        yield Table(f"{name}: one decode step or one whole prefill, in microseconds", header, rows)


def _timeline_row(timeline: Timeline, machine: Machine) -> list[str]:
    idle = sum(charge.gap_us for charge in timeline.charges)
    attention = sum(charge.gap_us + charge.own_us for charge in timeline.charges if _ATTENTION.search(charge.name))
    kv_rate = "-"
    if timeline.kv_bytes and attention:
        rate = timeline.kv_bytes / attention * 1e6
        kv_rate = f"{rate / 1e12:.2f} TB/s, {rate / machine.bytes_per_second:.0%}"
    times = timeline.wall_us, timeline.host_us, timeline.elapsed_us, idle, attention
    return [timeline.workload, *(f"{us:,.0f}" for us in times), kv_rate]


def charge_tables(title: str, charges: Sequence[Charge]) -> Iterator[Table]:
    elapsed = sum(charge.gap_us + charge.own_us for charge in charges)
    totals = [
        (sum(c.own_us for c in each), sum(c.gap_us for c in each), len(each), name)
        for name, each in grouped(charges, lambda charge: charge.name).items()
    ]
    rows = [
        [short(name), str(count), f"{own:,.1f}", f"{gap:,.1f}", f"{(own + gap) / elapsed:.1%}"]
        for own, gap, count, name in sorted(totals, reverse=True)
    ]
    header = ["kernel", "launches", "own time", "gaps before", "share"]
    yield Table(f"{title}: {elapsed:,.0f} microseconds by kernel", header, rows)

    repeats, block = repeated_block(charges)
    if len(block) > 1:
        rows = [[short(c.name), str(c.blocks), f"{c.own_us:.2f}", f"{c.gap_us:.2f}"] for c in block]
        each = sum(charge.gap_us + charge.own_us for charge in block)
        header = ["kernel", "blocks", "own time", "gap before"]
        yield Table(f"{title}: the launches that repeat {repeats} times, {each:,.1f} microseconds each", header, rows)
