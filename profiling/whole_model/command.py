"""`mirgemm-profile model`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from mirgemm.profiling.results import ModelRun, Rate, Timeline
from mirgemm.profiling.session import Session, measuring
from mirgemm.profiling.tables import charge_tables, model_tables
from mirgemm.profiling.timeline import charges
from mirgemm.profiling.whole_model.driver import FEW_TOKENS, MANY_TOKENS, Driver, final_length
from mirgemm.profiling.whole_model.limits import kv_bytes, limit
from mirgemm.profiling.whole_model.subject import Subject, open_subject
from mirgemm.profiling.whole_model.trace import trace
from mirgemm.profiling.workloads import Workload

STEADY_STEPS, TRACED_STEPS = 32, 4


def run(args: Namespace) -> None:
    workloads, tracing = list(dict.fromkeys(args.workloads)), bool(args.timeline or args.html)
    subjects = [open_subject(model, args.layers, args.deterministic) for model in args.models]
    longest = max(workloads, key=final_length)
    for checkpoint in (subject.checkpoint for subject in subjects):
        if final_length(longest) > checkpoint.description.max_positions:
            raise ValueError(
                f"{longest} needs {final_length(longest)} positions, and {checkpoint.name} has "
                f"{checkpoint.description.max_positions}. Choose shorter --workloads."
            )
    with measuring(args) as session:
        for subject in subjects:
            began = perf_counter()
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
            session.show(model_tables(model, session.results.machine))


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
                read = kv_bytes(self.subject.checkpoint.description, workload.batch, context)
                self._add_timeline(Timeline(str(workload), last, wall * 1e6, host * 1e6, read))

    def prefill(self, workload: Workload, tracing: bool) -> None:
        host = self.driver.stats.host_seconds
        times = [self.driver.generate(workload, 1) for _ in range(self.repeats if self.steady else 1)]
        host = (self.driver.stats.host_seconds - host) / len(times)
        if self.steady:
            self._add_rate(workload, min(times))
        if tracing:
            traced = list(charges(trace(lambda: self.driver.generate(workload, 1), self.session.device)))
            self._add_timeline(Timeline(str(workload), traced, min(times) * 1e6, host * 1e6, 0))

    def _timed(self, step: Callable[[], None], count: int) -> tuple[float, float]:
        """Seconds of one step: in all, and of the host's work. Each step waits for the one before it."""
        began, host = perf_counter(), self.driver.stats.host_seconds
        _repeat(step, count)
        return (perf_counter() - began) / count, (self.driver.stats.host_seconds - host) / count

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
