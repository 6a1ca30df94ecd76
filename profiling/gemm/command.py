"""`mirgemm-profile gemm`."""

from argparse import Namespace

from mirgemm.profiling.gemm.fusions import time_fusions
from mirgemm.profiling.gemm.host import time_host
from mirgemm.profiling.gemm.operands import encoding_of
from mirgemm.profiling.gemm.products import ProductBenchmark
from mirgemm.profiling.session import measuring
from mirgemm.profiling.tables import fusion_table, host_table, product_tables


def run(args: Namespace) -> None:
    shapes = list(dict.fromkeys(shape for named in args.shapes for shape in named))
    formats, tokens = list(dict.fromkeys(args.formats or ("nvfp4", args.activations))), list(dict.fromkeys(args.tokens))
    fp8 = args.activations == "fp8"
    if fp8 and ("bf16" in formats or args.fusions or args.host):
        raise ValueError("--activations fp8 is for quantized formats, without --fusions and --host")
    encodings = {encoding_of(format, shape)._replace(for_fp8=fp8) for format in formats for shape in shapes}
    with measuring(args) as session:
        results = session.results
        benchmark = ProductBenchmark(
            session, tokens, args.peers, args.repeats, args.tiles, args.stock, args.activations
        )
        benchmark.compile(encodings, shapes, formats)
        for format in formats:
            first = len(results.products)
            for product in (product for shape in shapes for product in benchmark.run(shape, format)):
                results.products.append(product)
                times = ", ".join(f"{name} {us:.1f}" for name, us in product.us.items())
                session.progress(f"{product.shape} {product.format} at {product.tokens}: {times}")
            session.show(product_tables(results.products[first:], results.machine))
        if args.fusions:
            for format in formats:
                results.fusions.extend(time_fusions(session, format, tokens, args.repeats))
            session.show([fusion_table(results.fusions)])
        if args.host:
            results.host_costs.extend(cost for format in formats for cost in time_host(format, session.device))
            session.show([host_table(results.host_costs)])
