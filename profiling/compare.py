"""Sets two files of results side by side, and finds the figures that got worse."""

from collections.abc import Iterator

from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.results import OURS, OURS_APART, Results
from mirgemm.profiling.tables import Table


def compare(before: Results, after: Results, tolerance: float) -> tuple[Table, list[str]]:
    """The table, and what regressed: a cost that grew by more than `tolerance`, or a GEMM that no longer runs."""
    if before.machine.device != after.machine.device:
        raise ProfilingError(
            f"the files are from different devices, {before.machine.device} and {after.machine.device}; "
            "measure both on one"
        )
    old, new = dict(_costs(before)), dict(_costs(after))
    rows, regressions = [], []
    for name, cost in old.items():
        if not cost or name not in new:
            continue
        now = new[name]
        worse = now is None or now > cost * (1 + tolerance)
        change = ["failed", "-"] if now is None else [f"{now:,.2f}", f"{now / cost - 1:+.1%}"]
        rows.append([name, f"{cost:,.2f}", *change, "WORSE" if worse else ""])
        if worse:
            regressions.append(name)
    if not rows:
        raise ProfilingError("the two files have no measurement in common")
    title = f"{len(rows)} figures in both files ({len(old.keys() ^ new.keys())} in only one); less is better"
    return Table(title, ["figure", "before", "after", "change", ""], rows), regressions


def _costs(results: Results) -> Iterator[tuple[str, float | None]]:
    """Our own figures: a slower peer is no regression."""
    for product in results.products:
        for name, note in ((OURS, ""), (OURS_APART, ", no overlap")):
            yield f"{product.shape}, {product.format}, {product.tokens} tokens{note} (us)", product.us.get(name)
    for fusion in results.fusions:
        yield f"{fusion.layer}, {fusion.format}, {fusion.tokens} tokens (us)", fusion.fused_us
    for run in results.models:
        for rate in run.rates:
            per_token = 1e6 / rate.tokens_per_second if rate.tokens_per_second else None
            yield f"{run.model}, {run.format}, {rate.workload} (us a token)", per_token
        for figure in run.figures:
            name = f"{run.model}, {run.format}, {figure.workload}"
            if figure.unit == "ms":
                yield f"{name} (ms)", figure.value
            else:
                yield f"{name} (1,000,000 / {figure.unit})", 1e6 / figure.value if figure.value else None
        for timeline in run.timelines:
            yield f"{run.model}, {run.format}, {timeline.workload} (us a step)", timeline.wall_us
        if run.memory and run.memory.peak_bytes:
            yield f"{run.model}, {run.format}, peak weight memory (MB)", run.memory.peak_bytes / 1e6
