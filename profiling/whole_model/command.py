"""`mirgemm-profile model`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, product
from time import perf_counter

from mirgemm import LLM, AsyncLLM
from mirgemm.cli.arguments import given
from mirgemm.profiling.results import ModelRun, Rate, Timeline
from mirgemm.profiling.session import Session, measuring
from mirgemm.profiling.tables import charge_tables, model_tables
from mirgemm.profiling.timeline import charges
from mirgemm.profiling.whole_model.driver import FEW_TOKENS, MANY_TOKENS, Driver, final_length
from mirgemm.profiling.whole_model.limits import kv_bytes, limit
from mirgemm.profiling.whole_model.subject import Subject, subject_of
from mirgemm.profiling.whole_model.trace import trace
from mirgemm.profiling.whole_model.traffic import Traffic
from mirgemm.profiling.workloads import ENGINE_LIMITS, Workload

STEADY_STEPS, TRACED_STEPS = 32, 4
TRAFFIC_CONTEXT = 32768


def run(args: Namespace) -> None:
    batches = [each for each in dict.fromkeys(args.workloads) if isinstance(each, Workload)]
    names = [each for each in dict.fromkeys(args.workloads) if isinstance(each, str)]
    subjects = [subject_of(args, model) for model in args.models]
    for checkpoint, workload in product((subject.checkpoint for subject in subjects), batches):
        if final_length(workload) > checkpoint.description.max_positions:
            raise ValueError(
                f"{workload} needs {final_length(workload)} positions, and {checkpoint.name} has "
                f"{checkpoint.description.max_positions}. Choose shorter --workloads."
            )
    with measuring(args) as session:
        for subject in subjects:
            model = _time_batches(session, subject, batches, args) if batches else None
            for kind, group in groupby(sorted(names, key=_engine_for), _engine_for):
                model = _time_traffic(session, subject, model, list(group), *kind, args)
            assert model is not None
            session.show(model_tables(model, session.results.machine))


def _time_batches(session: Session, subject: Subject, workloads: list[Workload], args: Namespace) -> ModelRun:
    began, tracing = perf_counter(), bool(args.timeline or args.html)
    with closing(Driver(subject, workloads, session.device, args.plans)) as driver:
        model = ModelRun(subject.checkpoint.name, driver.llm.formats, memory=driver.memory)
        session.results.models.append(model)
        session.progress(f"{model.model} in {model.format}: loaded in {perf_counter() - began:.1f} s")
        driver.warm_up(workloads)
        benchmark = _Benchmark(session, subject, driver, model, args.repeats, args.steady)
        if not args.steady:  # all rates come first: a tracer stays loaded, and slows later launches a little
            for workload in workloads:
                benchmark.generations(workload)
        if args.steady or tracing:
            for workload in workloads:
                (benchmark.steps if workload.phase == "decode" else benchmark.prefill)(workload, tracing)
    return model


def _engine_for(name: str) -> tuple[bool, int]:
    """Whether the workload needs an `AsyncLLM`, and its `max_num_seqs`."""
    return name == "tasks", 768 if name in ("1k_1k", "2k_128") else 256


def _time_traffic(
    session: Session,
    subject: Subject,
    model: ModelRun | None,
    names: list[str],
    is_async: bool,
    sequences: int,
    args: Namespace,
) -> ModelRun:
    description = subject.checkpoint.description
    context = min(TRAFFIC_CONTEXT, description.max_positions, getattr(args, "kv_cache_tokens", TRAFFIC_CONTEXT))
    limits = {"max_model_len": context, "max_num_seqs": sequences} | given(args, ENGINE_LIMITS)
    with closing(subject.load(session.device, AsyncLLM if is_async else LLM, plans=args.plans, **limits)) as llm:
        if model is None:
            session.results.models.append(model := ModelRun(subject.checkpoint.name, llm.formats))
        traffic = Traffic(llm, description.vocab_size)
        for name in names:
            try:
                model.figures.append(figure := traffic.measure(name))
                session.progress(f"{name}: {figure}")
            except ValueError as error:
                session.fail(f"{name}: {error}")
    return model


@dataclass(frozen=True)
class _Benchmark:
    session: Session
    subject: Subject
    driver: Driver
    model: ModelRun
    repeats: int
    steady: bool  # whether rates come from `steps` and `prefill`

    def generations(self, workload: Workload) -> None:
        if workload.phase == "prefill":
            self._add_rate(workload, min(self.driver.generate(workload, 1) for _ in range(self.repeats)))
        elif (seconds := self.driver.decode_seconds(workload, self.repeats)) > 0:
            self._add_rate(workload, seconds, workload.prompt + (FEW_TOKENS + MANY_TOKENS) / 2)
        else:
            self.session.fail(f"{workload}: its prefill varies by more than its decode takes. Use --steady.")

    def steps(self, workload: Workload, tracing: bool) -> None:
        with self.driver.decoding(workload) as step:
            wall, host = self._timed(step, STEADY_STEPS)
            context = workload.prompt + STEADY_STEPS
            if self.steady:
                self._add_rate(workload, wall, context)
            if tracing:
                traced = list(charges(trace(lambda: _repeat(step, TRACED_STEPS), self.session.device)))
                # The last step has had the others to get ahead of the GPU, as it is in a long run.
                last = traced[len(traced) - len(traced) // TRACED_STEPS :]
                read = kv_bytes(self.subject, workload.batch, context)
                self._add_timeline(Timeline(str(workload), last, wall * 1e6, host * 1e6, read))

    def prefill(self, workload: Workload, tracing: bool) -> None:
        host = self.driver.host_seconds
        times = [self.driver.generate(workload, 1) for _ in range(self.repeats if self.steady else 1)]
        host = (self.driver.host_seconds - host) / len(times)
        if self.steady:
            self._add_rate(workload, min(times))
        if tracing:
            traced = list(charges(trace(lambda: self.driver.generate(workload, 1), self.session.device)))
            self._add_timeline(Timeline(str(workload), traced, min(times) * 1e6, host * 1e6, 0))

    def _timed(self, step: Callable[[], None], count: int) -> tuple[float, float]:
        """Seconds of one step: in all, and of the host's work. Each step waits for the one before it."""
        began, host = perf_counter(), self.driver.host_seconds
        _repeat(step, count)
        return (perf_counter() - began) / count, (self.driver.host_seconds - host) / count

    def _add_rate(self, workload: Workload, seconds: float, context: float = 0) -> None:
        tokens = workload.batch * (workload.prompt if workload.phase == "prefill" else 1)
        best = limit(self.subject, workload, context, self.session.results.machine)
        self.model.rates.append(Rate(str(workload), tokens / seconds, best))
        self.session.progress(f"{workload}: {tokens / seconds:,.0f} tokens a second")

    def _add_timeline(self, timeline: Timeline) -> None:
        if not timeline.charges:
            return self.session.fail(f"{timeline.workload}: torch.profiler saw no kernels. Is another profiler on?")
        self.model.timelines.append(timeline)
        self.session.show(charge_tables(timeline.workload, timeline.charges))


def _repeat(step: Callable[[], None], count: int) -> None:
    for _ in range(count):
        step()
