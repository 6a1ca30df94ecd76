"""The pictures of the HTML page."""

from collections.abc import Iterator, Sequence
from itertools import cycle

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from mirgemm.profiling.results import CUBLAS, HUMMING, OURS, OURS_APART, Machine, Product, Timeline
from mirgemm.profiling.tables import grouped, short
from mirgemm.profiling.timeline import Charge, repeated_block

WIDTH = 10.5  # inches
LIMIT = {"color": "#999", "linestyle": ":"}
STYLES = {
    CUBLAS: {"color": "#555", "marker": "s"},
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
        limits = [machine.least_seconds(product.nbytes, product.flops) * 1e6 for product in of_shape]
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
