"""The `mirgemm-profile` command line. It imports torch only to measure, so `--help` and `compare` are instant."""

import argparse
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from cutlass_plans import PlanError
from mirgemm.cli.arguments import ENGINE_FLAGS, add_optional_flags, positive_integer
from mirgemm.extras import require
from mirgemm.model.errors import CheckpointError
from mirgemm.profiling import workloads
from mirgemm.profiling.compare import compare
from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.gemm.published import DENSE, MODELS, parse_shapes
from mirgemm.profiling.nsight import compute, systems
from mirgemm.profiling.results import Results
from mirgemm.profiling.workloads import GEMM_FORMATS, LLAMA_SHAPES, PEERS, PRESETS, Workload

Value = TypeVar("Value")

_MODEL = (
    f"a checkpoint's folder or hub id; or, for random weights, a config.json or one of {', '.join(PRESETS)}. "
    "Add :nvfp4, :mxfp4, :int4, :fp8 or :bf16 to choose the format"
)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(argv)
    args.command_line = shlex.join(["mirgemm-profile", *argv])
    return exit_status(lambda: args.run(args))


def exit_status(run: Callable[[], object]) -> int:
    try:
        run()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (ProfilingError, CheckpointError, PlanError, ValueError, OSError, MemoryError, ImportError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _run_of(module: str) -> Callable[[argparse.Namespace], None]:
    return lambda args: import_module(f"mirgemm.profiling.{module}").run(args)


def _nsight(args: argparse.Namespace) -> None:
    tool, report = args.tool, Path(args.target)
    if report.suffix.lower() != tool.TOOL.suffix:
        report = Path(str(args.out).removesuffix(tool.TOOL.suffix) + tool.TOOL.suffix)
        names = "target", "device", "tokens", "layers", "deterministic", "activations", "kv_cache_dtype", "eager"
        target = {name: getattr(args, name) for name in names}
        tool.record(target | {"workload": str(args.workload)}, report, args.full)
        print(f"The report is {report}\n")
    elif not report.is_file():
        raise ProfilingError(f"There is no file {report}")
    print(*tool.read(report), sep="\n")


def _compare(args: argparse.Namespace) -> None:
    table, regressions = compare(Results.read(args.before), Results.read(args.after), args.tolerance / 100)
    print(table)
    if regressions:
        raise ProfilingError(f"{len(regressions)} of {len(table.rows)} figures are over {args.tolerance:g}% worse.")


def _report(args: argparse.Namespace) -> None:
    from mirgemm.profiling.tables import all_tables

    results = Results.read(args.results)
    if not args.html and not args.svg:
        print(*all_tables(results), sep="\n")
        return
    require("matplotlib", "plots")
    from mirgemm.profiling.page import render_page, summary_svg

    if args.html:
        args.html.write_text(render_page(results), "utf-8")
    if args.svg:
        args.svg.write_bytes(summary_svg(results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mirgemm-profile", description="Where the time goes, and how far the limit is.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    gemm = command("gemm", "time single GEMMs beside cuBLAS and Humming", _run_of("gemm.command"))
    add = gemm.add_argument
    add("shapes", nargs="*", type=_parsed(parse_shapes), default=[LLAMA_SHAPES], metavar="NxK",
        help=f"or a model, for its projections: {', '.join(DENSE)} (default: llama-3.1-8b)")  # fmt: skip
    add("--formats", nargs="+", type=str.lower, choices=GEMM_FORMATS,
        help="default: nvfp4 bf16")  # fmt: skip
    add("--activations", type=str.lower, choices=["bf16", "fp8"], default="bf16",
        help="fp8 times FP8 inputs, ours and the peers'; the default formats are then nvfp4 fp8")  # fmt: skip
    _add_tokens(gemm, [1, 16, 64, 256, 1024, 4096])
    add("--peers", nargs="*", type=str.lower, choices=PEERS, default=PEERS, help="default: both; no names for none")
    add("--tiles", nargs="?", type=_at_least(1), const=float("inf"), default=0, metavar="FACTOR",
        help="time every candidate tile, or those predicted to take at most FACTOR times the best")  # fmt: skip
    add("--stock", action="store_true", help="time CUTLASS's own BF16 kernel as a tile; it compiles for over a minute")
    add("--fusions", action="store_true", help="also time the QKV pack and SwiGLU against their GEMMs one by one")
    add("--host", action="store_true", help="also time the host's share of an eager call against F.linear's")
    add("--repeats", type=positive_integer, default=9, metavar="N", help="replays of a graph at most (default: 9)")

    add = command("sweep", "time the tiles on published models' GEMMs, for fit", _run_of("gemm.sweep")).add_argument
    add("timings", type=Path, metavar="TIMINGS.jsonl", help="the file to write")
    add("--within", type=_at_least(1), default=1.25, metavar="FACTOR",
        help="time the tiles that are predicted to take at most FACTOR times the best (default: 1.25)")  # fmt: skip
    add("--activations", nargs="*", type=str.lower, choices=["bf16", "fp8"], default=["bf16", "fp8"],
        help="the inputs with which single GEMMs are timed (default: both)")  # fmt: skip
    add("--models", nargs="*", default=MODELS, metavar="MODEL",
        help=f"in which small M is timed too (default: {' '.join(MODELS)})")  # fmt: skip
    add("--device", default="cuda", help="cuda or cuda:N")

    add = command("fit", "fit selection's cost model to a sweep; needs no GPU", _run_of("gemm.fit")).add_argument
    add("timings", nargs="+", type=Path, metavar="TIMINGS.jsonl", help="from sweep")
    add("--out", type=Path, metavar="FILE", help="write the constants, as in cutlass_plans/gemm/costs.json")

    model = command("model", "time a whole model's decode and prefill", _run_of("whole_model.command"))
    add, standard = model.add_argument, ["decode:1", "decode:8", "decode:64", "prefill"]
    add("models", nargs="+", metavar="MODEL", help=_MODEL)
    add("--workloads", nargs="+", type=_parsed(workloads.parse_workload), default=list(map(Workload.parse, standard)),
        metavar="PHASE[:BATCH[xPROMPT]]",
        help=f"or {', '.join(workloads.TRAFFIC)} (default: {' '.join(standard)})")  # fmt: skip
    limits = {name: ENGINE_FLAGS[name] for name in workloads.ENGINE_LIMITS}
    add_optional_flags(model, "engine", "These arguments of LLM are for the named workloads.", limits)
    add = model.add_argument_group("shapes", "These are for the workloads decode and prefill.").add_argument
    add("--repeats", type=positive_integer, default=3, metavar="N", help="take the best of N runs (default: 3)")
    add("--steady", action="store_true", help="quicker: time decode steps after one prefill, not whole generations")
    add("--timeline", action="store_true", help="trace a step of each workload, kernel by kernel; --html does too")

    startup = command("startup", "time a new process up to its first token", _run_of("whole_model.startup"))
    company = command("company", "count one request's different results among others", _run_of("whole_model.company"))
    update = command("update", "time update_weights, sleep and wake_up", _run_of("whole_model.update"))
    for each in startup, company, update:
        each.add_argument("model", metavar="MODEL", help=_MODEL)
    add = company.add_argument
    add("--runs", type=positive_integer, default=100, metavar="N", help="default: 100")
    add("--prompt", type=positive_integer, default=3000, metavar="N", help="its tokens (default: 3000)")
    add("--batch", type=positive_integer, default=256, metavar="N", help="the largest (default: 256)")

    speculation = command("speculation", "time rounds, with forced acceptance", _run_of("whole_model.speculation"))
    add = speculation.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--method", type=str.lower, default="ngram", help="ngram (default), mtp or dflash")
    add("--drafter", metavar="MODEL", help="for dflash (default: one of 5 layers, with random weights)")
    add("--quantization", type=str.lower, metavar="FORMAT", help="of the drafter")
    add("--drafts", type=positive_integer, default=7, metavar="N", help="in a round (default: 7)")
    add("--accepted", nargs="+", type=positive_integer, metavar="N", help="tokens a round (default: 1 and all)")
    add("--batches", nargs="+", type=positive_integer, default=[1, 8, 64], metavar="N", help="default: 1 8 64")
    add("--prompt", type=positive_integer, default=512, metavar="N", help="its tokens (default: 512)")
    add("--steps", type=positive_integer, default=32, metavar="N", help="that are timed (default: 32)")

    serve = command("serve", "time chats through `mirgemm serve`, beside the same offline", _run_of("serving.command"))
    add = serve.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--requests", type=positive_integer, default=1000, metavar="N", help="default: 1000")
    add("--streams", type=positive_integer, default=256, metavar="N", help="at once (default: 256)")
    add("--shrink", type=positive_integer, default=1, metavar="N", help="divide every length by N, to try it on a CPU")

    perplexity = command("perplexity", "what formats and options cost in quality", _run_of("whole_model.perplexity"))
    perplexity.set_defaults(layers=None, deterministic=False)
    add = perplexity.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or hub id. Add :FORMAT to quantize a BF16 one")
    add("--reference", metavar="MODEL", help="for KL divergence and top-1 agreement (default: MODEL as it is stored)")
    add("--text", type=Path, metavar="FILE", help="in UTF-8 (default: the language reference that Python ships)")
    add("--windows", type=positive_integer, default=8, metavar="N", help="spread evenly over the text (default: 8)")
    add("--window-tokens", type=positive_integer, default=512, metavar="N", help="default: 512")
    add("--device", default="auto", help="cuda, cuda:N or cpu (default: the GPU if there is one)")

    for each in model, startup, serve:
        each.add_argument("--plans", type=Path, metavar="DIR", help="a bundle from `mirgemm precompile`")
    for benchmark in gemm, model:
        benchmark.add_argument("--json", type=Path, metavar="FILE", help="write the results, as they come")
        benchmark.add_argument("--html", type=Path, metavar="FILE", help="write one page with tables and plots")

    ncu = command("ncu", "run a shape or a model's step under Nsight Compute: what bounds each kernel", _nsight)
    nsys = command("nsys", "run a shape or a model's step under Nsight Systems: ranges, kernels and gaps", _nsight)
    for nsight, tool in (ncu, compute), (nsys, systems):
        nsight.set_defaults(tool=tool)
        add = nsight.add_argument
        add("target", metavar="TARGET", help=f"NxK[:FORMAT], a MODEL[:FORMAT], or a {tool.TOOL.suffix} to read again")
        _add_tokens(nsight, [1])
        add("--workload", type=_parsed(Workload.parse), default="decode:1", help="of a model (default: decode:1)")
        add("--out", type=Path, default="mirgemm", metavar="FILE", help=f"default: mirgemm{tool.TOOL.suffix}")
        add("--full", action="store_true", help="record much more, for the tool's own window")
    ncu.set_defaults(eager=True)
    nsys.add_argument("--eager", action="store_true", help="decode without a graph, to see layers' and plans' ranges")

    for each in model, startup, company, update, speculation, serve, ncu, nsys:
        each.add_argument("--layers", type=positive_integer, metavar="N", help="of a model with random weights")
    for each in model, startup, company, update, speculation, serve, ncu, nsys, perplexity:
        add = each.add_argument
        add("--activations", type=str.lower, default="auto", help="auto (default), bf16, fp8 or fp4")
        add("--kv-cache-dtype", type=str.lower, default="auto", help="auto (default), which is BF16, or fp8")
    for each in gemm, model, startup, company, update, speculation, serve, ncu, nsys:
        each.add_argument("--deterministic", action="store_true", help="use the kernels of deterministic=True")
        each.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try the command out")

    add = command("compare", "set two JSON files side by side, and fail on a regression", _compare).add_argument
    add("before", type=Path, metavar="A.json")
    add("after", type=Path, metavar="B.json")
    add("--tolerance", type=_at_least(0), default=5.0, metavar="PERCENT", help="default: 5")

    add = command("report", "show a JSON file again, as tables, a page or one plot", _report).add_argument
    add("results", type=Path, metavar="RESULTS.json")
    add("--html", type=Path, metavar="FILE", help="write one page with tables and plots")
    add("--svg", type=Path, metavar="FILE", help="write one plot that sums the results up")
    return parser


def _add_tokens(parser: argparse.ArgumentParser, default: list[int]) -> None:
    help = f"rows that a shape multiplies (default: {' '.join(map(str, default))})"
    parser.add_argument("--tokens", nargs="+", type=positive_integer, default=default, metavar="N", help=help)


def _parsed(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    def value(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:  # whose words argparse would replace with its own
            raise argparse.ArgumentTypeError(str(error)) from None

    return value


def _at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not float(text) >= least:
            raise argparse.ArgumentTypeError(f"expected {least} or more, not {text!r}")
        return float(text)

    return number
