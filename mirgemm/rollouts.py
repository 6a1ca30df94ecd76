"""What a trainer does to an engine between its rollouts: update its weights, and borrow its memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from mirgemm.devices import explaining_memory
from mirgemm.engine.core import Core
from mirgemm.engine.parking import Parking
from mirgemm.engine.thread import Engine
from mirgemm.model.decoder import Decoder
from mirgemm.model.layers.building import finish_writes
from mirgemm.model.updating import LiveWeights, tensors_in

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class Rollouts:
    """Each method runs while the engine waits, on its caller's thread and stream: a trainer gathers tensors there."""

    def __init__(
        self,
        engine: Engine,
        decoder: Decoder,
        weights: LiveWeights,
        binaries: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._engine, self._binaries, self._device = engine, binaries, decoder.device
        self._model: tuple[Decoder, LiveWeights] | None = decoder, weights
        # No update writes the padding of a packed weight that comes in parts, and it must be zeros.
        self._parkings = {"weights": Parking(zero_dropped=True), "kv_cache": Parking(zero_dropped=False)}
        self.asleep: frozenset[str] = frozenset()

    def update_weights(self, named_tensors: NamedTensors) -> None:
        pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        if not isinstance(pairs, Iterable):
            raise ValueError(f"Expected (name, tensor) pairs, as from named_parameters(), not {type(pairs).__name__}.")
        remedy = "Lower gpu_memory_utilization, or wake only the weights before an update."
        with self._paused() as (_, decoder, weights), self._binaries():
            if "weights" in self.asleep:
                raise RuntimeError('This LLM is asleep. Call wake_up(), or wake_up(tags=["weights"]), first.')
            with explaining_memory(self._device, "an update of the weights", remedy):
                weights.update(decoder, pairs)

    def sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise ValueError(f"level must be 1, which keeps the weights on the host, or 2, not {level!r}.")
        with self._paused() as (core, _, weights):
            self.asleep, worker = frozenset(self._parkings), core.worker
            worker.forget_graphs()
            self._parkings["kv_cache"].drop(worker.scratch)
            if level == 2:
                self._parkings["weights"].drop(weights.drop())
            held = tensors_in(worker)
            self._parkings["weights"].keep(t for t in held if t.device == self._device and t.untyped_storage().nbytes())
            torch.cuda.empty_cache()

    def wake_up(self, tags: Iterable[str] | None) -> None:
        tags = list(self._parkings if tags is None else [tags] if isinstance(tags, str) else tags)
        if not set(tags) <= self._parkings.keys():
            raise ValueError(f'tags must be among "weights" and "kv_cache", not {tags!r}.')
        remedy = "Free what others hold, and call wake_up again."
        with self._paused(forget_prefixes=False), explaining_memory(self._device, "waking up", remedy):
            for tag in tags:
                self._parkings[tag].restore()
                finish_writes(self._device)
                self.asleep -= {tag}

    def reset_prefix_cache(self) -> None:
        with self._paused():
            pass

    def close(self) -> None:
        self._model, self._parkings = None, {tag: Parking(False) for tag in self._parkings}

    @contextmanager
    def _paused(self, forget_prefixes: bool = True) -> Iterator[tuple[Core, Decoder, LiveWeights]]:
        with self._engine.paused() as core:
            assert self._model
            decoder, weights = self._model
            try:
                if forget_prefixes:
                    core.scheduler.clear()
                yield core, decoder, weights
            finally:
                self._engine.hindrance = self._hindrance(weights)

    def _hindrance(self, weights: LiveWeights) -> str | None:
        if self.asleep:
            return "This LLM is asleep. Call wake_up() first."
        if missing := weights.missing:
            return (
                f"This LLM is half updated. update_weights must still be given {len(missing)} of its tensors, such as "
                f"{min(missing)}: all that sleep(level=2) dropped, or that a failed update had already taken."
            )
        return None
