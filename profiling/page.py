"""Results as one HTML page that needs no other file and runs no script."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mirgemm.profiling import charts, tables
from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.results import Results
from mirgemm.profiling.tables import Table


@dataclass(frozen=True)
class Picture:
    title: str
    svg_base64: str


def render_page(results: Results) -> str:
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(
        files(__package__).joinpath("page.html").read_text("utf-8")
    )
    return template.render(results=results, machine=tables.describe_machine(results.machine), parts=_parts(results))


def _parts(results: Results) -> Iterator[str | Picture | Table]:
    """Headings, pictures and tables."""
    machine = results.machine
    for format, products in tables.grouped(results.products, lambda product: product.format).items():
        yield f"GEMMs in {format}"
        yield _picture("Time against tokens", partial(charts.time_against_tokens, products, machine))
        yield _picture("Roofline", partial(charts.roofline, products, machine))
        yield from tables.product_tables(products, machine)
    if results.fusions:
        yield "Fusions"
        yield tables.fusion_table(results.fusions)
    if results.host_costs:
        yield "Eager calls"
        yield tables.host_table(results.host_costs)
    for run in results.models:
        yield f"{run.model} in {run.format}"
        yield from tables.model_tables(run, machine)
        for timeline in run.timelines:
            yield f"{run.model} in {run.format}, {timeline.workload}"
            yield _picture("Timeline", partial(charts.timeline_chart, timeline))
            yield from tables.charge_tables(timeline.workload, timeline.charges)


def summary_svg(results: Results) -> bytes:
    if not results.products and not results.models:
        raise ProfilingError("the results have no GEMM and no model to plot")
    return _svg(partial(charts.speedup_chart if results.products else charts.rate_chart, results))


def _picture(title: str, draw: Callable[[], Figure]) -> Picture:
    return Picture(title, base64.b64encode(_svg(draw)).decode())


def _svg(draw: Callable[[], Figure]) -> bytes:
    svg = io.BytesIO()
    # A name may have a $ in it. The salt keeps the ids, and so the file, the same for the same results.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "svg.hashsalt": "mirgemm"}):
        draw().savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
