"""The pictures of the HTML page, and the one that sums results up."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from statistics import geometric_mean
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from mirgemm.profiling.results import CUBLAS, CUBLAS_FP8, HUMMING, OURS, OURS_APART, Machine, Product, Results, Timeline
from mirgemm.profiling.tables import grouped, short, speedups
from mirgemm.profiling.timeline import Charge, repeated_block

WIDTH = 10.5  # inches
LIMIT: dict[str, Any] = {"color": "#999", "linestyle": ":"}
STYLES: dict[str, dict[str, Any]] = {
    CUBLAS: {"color": "#555", "marker": "s"},
    CUBLAS_FP8: {"color": "#555", "marker": "D"},
    HUMMING: {"color": "#e08214", "marker": "^"},
    OURS_APART: {"color": "#92b8dc", "marker": "."},
    OURS: {"color": "#1766ad", "marker": "o"},
}


def time_against_tokens(products: Sequence[Product], machine: Machine) -> Figure:
    """Of one format: a panel for each shape."""
    shapes = grouped(sorted(products, key=lambda product: product.tokens), lambda product: product.shape)
    columns = min(len(shapes), 2)
    rows = -(-len(shapes) // columns)
    figure = Figure(figsize=(WIDTH, 3.3 * rows), layout="constrained")
    for index, (shape, of_shape) in enumerate(shapes.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=shape, xlabel="tokens", ylabel="microseconds")
        tokens = [product.tokens for product in of_shape]
        limits = [product.on(machine).least_seconds(product.nbytes, product.flops) * 1e6 for product in of_shape]
        axes.plot(tokens, limits, label="limit", **LIMIT)
        for name, style in STYLES.items():
            if points := [(product.tokens, product.us[name]) for product in of_shape if name in product.us]:
                axes.plot(*zip(*points, strict=True), label=name, markersize=4, **style)
        _log_axes(axes)
        axes.set_xticks(tokens)
        if index == 1:
            axes.legend(frameon=False)
    return figure


def roofline(products: Sequence[Product], machine: Machine) -> Figure:
    """cuBLAS is left out of a quantized format's: it reads other bytes."""
    figure = Figure(figsize=(WIDTH, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="operations a byte", ylabel="TFLOP/s")
    machine = products[0].on(machine)
    ridge = machine.flops_per_second / machine.bytes_per_second
    intensities = [product.flops / product.nbytes for product in products]
    roof = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
    axes.plot(roof, [flops / machine.least_seconds(1, flops) / 1e12 for flops in roof], label="limit", **LIMIT)
    for name in (CUBLAS if products[0].format == "bf16" else HUMMING, OURS):
        if points := [(p.flops / p.nbytes, p.flops / p.us[name] / 1e6) for p in products if p.us.get(name)]:
            axes.plot(*zip(*points, strict=True), label=name, linestyle="", alpha=0.75, **STYLES[name])
    _log_axes(axes)
    axes.legend(frameon=False)
    return figure


def timeline_chart(timeline: Timeline) -> Figure:
    """The whole stretch as a strip, and under it the launches of a mean layer, one a row."""
    repeats, block = repeated_block(timeline.charges)
    by_name = grouped(timeline.charges, lambda charge: charge.name)
    by_time = sorted(by_name, key=lambda name: -sum(charge.own_us for charge in by_name[name]))
    palette = colormaps["tab20"]
    colors = dict(zip(by_time, cycle(map(palette, [*range(0, 20, 2), *range(1, 20, 2)]))))

    heights = [1.3, 0.8 + 0.27 * len(block)] if block else [1.3]
    figure = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    strip = parts[0].add_subplot(yticks=[], xlabel="microseconds; white is a gap", xlim=(0, timeline.elapsed_us))
    strip.broken_barh(list(_spans(timeline.charges)), (0, 1), color=[colors[c.name] for c in timeline.charges], lw=0)
    strip.set_ylim(0, 1)
    if block:
        axes = parts[1].add_subplot(xlabel=f"microseconds, the mean of {repeats} repeats")
        starts, lengths = zip(*_spans(block), strict=True)
        bars = axes.barh(range(len(block)), lengths, left=starts, color=[colors[charge.name] for charge in block])
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(range(len(block)), [short(charge.name) for charge in block], fontsize=8)
        axes.set(xlim=(0, 1.07 * (starts[-1] + lengths[-1])), ylim=(len(block) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def speedup_chart(results: Results) -> Figure:
    """Each format beside its nearest peer: Humming where it ran, else cuBLAS."""
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="tokens", ylabel="the peer's time over ours")
    axes.set_title(f"One GEMM on {results.machine.device}: the geometric mean over the shapes")
    axes.axhline(1, **LIMIT)
    for format, products in grouped(results.products, lambda product: product.format).items():
        peer = next((name for name in (HUMMING, CUBLAS_FP8) if any(name in p.us for p in products)), CUBLAS)
        columns = sorted(grouped(products, lambda product: product.tokens).items())
        if points := [(tokens, geometric_mean(each)) for tokens, column in columns if (each := speedups(column, peer))]:
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=f"{format} against {peer}")
            axes.legend(frameon=False)
    counts = sorted({product.tokens for product in results.products})
    axes.set_xticks(counts, [f"{tokens:,}" for tokens in counts])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def rate_chart(results: Results) -> Figure:
    rates = [(f"{run.model} in {run.format}, {rate.workload}", rate) for run in results.models for rate in run.rates]
    figure = Figure(figsize=(WIDTH, 0.9 + 0.25 * len(rates)), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 115), xlabel=f"percent of the limit on {results.machine.device}")
    shares = [100 * rate.tokens_per_second / rate.limit for _, rate in rates]
    bars = axes.barh(range(len(rates)), shares, color=STYLES[OURS]["color"], tick_label=[name for name, _ in rates])
    axes.bar_label(bars, [f"{rate.tokens_per_second:,.0f} tokens/s" for _, rate in rates], padding=2)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _spans(charges: Sequence[Charge]) -> Iterator[tuple[float, float]]:
    end = 0.0
    for charge in charges:
        yield end + charge.gap_us, charge.own_us
        end += charge.gap_us + charge.own_us


def _log_axes(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", length=0)
    axes.grid(color="#eee")
    axes.spines[["top", "right"]].set_visible(False)
