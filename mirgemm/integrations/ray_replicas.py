"""`mirgemm generate --replicas`: one engine in each Ray actor. Only this machine needs to see the files."""

import os
import sys
import traceback
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mirgemm.batch.answerer import Answerer
from mirgemm.batch.dealer import Dealer
from mirgemm.batch.task import Result, Task
from mirgemm.extras import require
from mirgemm.integrations.ray_cluster import cluster
from mirgemm.llm import LLM

_LOADS = 3  # in a row that may end in a replica's death


@dataclass(frozen=True)
class Placement:
    """What a replica loads, and what it asks of Ray."""

    model: str | os.PathLike[str]
    options: Mapping[str, Any]
    resources: Mapping[str, int]

    @classmethod
    def of(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> "Placement":
        device = options.get("device", "auto")
        if device not in ("auto", "cpu", "cuda"):
            raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', as Ray chooses each replica's GPU: {device!r}.")
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in require("ray", extra="ray").cluster_resources())
        # A replica has a working folder and an environment of its own.
        if (folder := Path(model).expanduser()).is_dir():
            model = folder.absolute()
        if plans := options.get("plans") or os.environ.get("MIRGEMM_PLANS"):
            options = {**options, "plans": Path(plans).expanduser().absolute()}
        return cls(model, options, {"num_gpus": int(on_gpus), "num_cpus": int(not on_gpus)})


def answer_on_replicas(
    tasks: Iterable[Task], count: int, replicas: int, model: str, options: Mapping[str, Any]
) -> Generator[Result, None, None]:
    """What `answer_tasks` gives for these `count` tasks."""
    with cluster(replicas) as is_fixed:
        ray, placement = require("ray", extra="ray"), Placement.of(model, options)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if is_fixed and placement.resources["num_gpus"] and gpus < replicas:
            raise ValueError(f"--replicas is {replicas}, and each needs a GPU, but this machine has {gpus}.")
        pool = _Pool(ray, placement, Dealer(tasks), share=-(-count // replicas))
        try:
            for _ in range(min(replicas, count)):
                pool.start()
            while count:
                yield from (results := pool.wait())
                count -= len(results)
        except ray.exceptions.RayError as error:
            raise ChildProcessError(f"A replica failed: {str(error).strip().splitlines()[-1]}") from error
        finally:
            pool.close()


class _Replica:
    def load(self, placement: Placement) -> int:
        self._answerer = Answerer(LLM(placement.model, **placement.options))
        return self._answerer.capacity

    def exchange(self, tasks: list[Task]) -> list[Result] | str:
        """Text is the error of an engine that has failed for good, which is a death like any other."""
        llm, results = self._answerer.llm, []
        try:
            results = self._answerer.exchange(tasks)
        except Exception:
            if llm.error is None:
                raise
        return results if llm.error is None else "".join(traceback.format_exception(llm.error))


class _Pool:
    """A replica has one call under way at a time. Its engine goes on between them."""

    def __init__(self, ray: Any, placement: Placement, dealer: Dealer, share: int) -> None:
        """No replica takes more than `share` tasks at once, so that a short file is shared too."""
        self._ray, self._placement, self._dealer, self._share = ray, placement, dealer, share
        self._actor = ray.remote(**placement.resources)(_Replica)
        self._calls: dict[Any, Any] = {}  # the replica of each
        self._capacities: dict[Any, int] = {}  # of the replicas that have loaded
        self._failed_loads = 0

    def start(self) -> None:
        replica = self._actor.remote()
        self._calls[replica.load.remote(self._placement)] = replica

    def wait(self) -> list[Result]:
        for replica, capacity in self._capacities.items():
            if replica not in self._calls.values():
                tasks = self._dealer.deal(replica, capacity)
                if self._dealer.is_busy(replica):
                    self._calls[replica.exchange.remote(tasks)] = replica
        (call,), _ = self._ray.wait(list(self._calls))
        replica, errors = self._calls.pop(call), self._ray.exceptions
        try:
            reply = self._ray.get(call)
        except (errors.RayActorError, errors.OutOfMemoryError) as error:
            self._failed_loads += replica not in self._capacities
            if self._failed_loads >= _LOADS + len(self._calls):
                raise
            reply = str(error)
        if isinstance(reply, str):
            print(f"A replica died: {reply.strip()}", file=sys.stderr)
            self._capacities.pop(replica, None)
            self._ray.kill(replica)
            self.start()
            return self._dealer.died(replica)
        if replica not in self._capacities:
            self._capacities[replica], self._failed_loads = min(reply, self._share), 0
            return []
        self._dealer.finished(replica, reply)
        return list(reply)

    def close(self) -> None:
        for replica in {*self._calls.values(), *self._capacities}:
            self._ray.kill(replica)
