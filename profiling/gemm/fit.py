"""`mirgemm-profile fit`: fits the cost model's constants to the times of a sweep."""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cutlass_plans import Card, Gate, Spec, candidates
from cutlass_plans.gemm import COSTS, Costs, Tile, TileCost, tile_key
from cutlass_plans.weights import ENCODINGS_BY_NAME, Form
from mirgemm.profiling.errors import ProfilingError

_GLOBALS = [field.name for field in fields(Costs) if field.name != "tiles"]
_ROUNDS = 10
_ABSOLUTE = 0.15  # the weight of a case's common error. Selection needs only the ratios between its tiles.
_PRIOR = 0.02  # the weight that holds a constant which the times say little about to its present value
_EMPHASIS = 2  # each round, a case's weight grows by this power of its regret
_IN_MODEL = 4  # the weight of a case that was timed inside a model
_OUTLIER = 0.03  # a larger relative error counts as linear, not squared


class Case(NamedTuple):
    spec: Spec
    multiprocessors: int
    choices: list[tuple[Tile, int, int, int]]  # as `Costs.microseconds` takes them
    us: NDArray[np.float64]
    weight: float = 1

    def predicted(self, costs: Costs) -> NDArray[np.float64]:
        return np.array([costs.microseconds(self.spec, self.multiprocessors, *choice) for choice in self.choices])

    def regret(self, costs: Costs) -> float:
        """The time of the choice that `costs` would make, over that of the fastest."""
        return float(self.us[self.predicted(costs).argmin()] / self.us.min())


def run(args: Namespace) -> None:
    cases = list(read_cases(args.timings))
    fitted = fit(cases, COSTS)
    print(f"The chosen tile's time over the fastest one's, in {len(cases)} cases:")
    for name, costs in ("now", COSTS), ("fitted", fitted):
        regrets = np.array([case.regret(costs) for case in cases])
        mean, most, worst = regrets.mean(), np.quantile(regrets, 0.95), regrets.max()
        print(f"{name:8}mean {mean:.3f}, 95th percentile {most:.3f}, worst {worst:.3f}")
    if args.out:
        args.out.write_text(fitted.to_json(), "utf-8")


def read_cases(paths: Iterable[Path]) -> Iterator[Case]:
    """The times of tiles that no longer exist are left out."""
    for path in paths:
        for number, text in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            try:
                if text.strip() and (case := _case(json.loads(text))).choices:
                    yield case
            except (ValueError, KeyError, TypeError) as error:
                raise ProfilingError(f"{path}, line {number} is not from `mirgemm-profile sweep`: {error!r}") from None


def _case(line: dict[str, Any]) -> Case:
    encoding, in_features, out_features, gated, experts = line["form"]
    form = Form(ENCODINGS_BY_NAME[encoding], in_features, out_features, Gate.SILU if gated else None, experts)
    spec = Spec(line["tokens"], form, torch.float32 if line["fp32"] else torch.bfloat16, line["after_gemm"])
    spec = spec._replace(input_format=form.input_format)
    card = Card(multiprocessors=line["multiprocessors"])
    timed = {
        (choice.tile, choice.segment_steps, choice.split, choice.stream_k): line["us"][str(choice)]
        for choice in candidates(spec, card)
        if isinstance(choice.tile, Tile) and str(choice) in line["us"]
    }
    weight = _IN_MODEL if line.get("in_model") else 1
    return Case(spec, card.multiprocessors, list(timed), np.array(list(timed.values())), weight)


def fit(cases: Sequence[Case], start: Costs) -> Costs:
    """Least squares of the logarithms of the times, by damped Gauss-Newton steps on the logarithms of the constants."""
    if not cases:
        raise ProfilingError("there are no times to fit")
    timed = [(tile, case.spec.form.encoding) for case in cases for tile, *_ in case.choices]
    tiles = {tile_key(*each): start.of_tile(*each) for each in timed}
    places = {key: place for place, key in enumerate(tiles)}
    owners, width = np.array([places[tile_key(*each)] for each in timed]), len(TileCost._fields)
    first = np.log(
        [*(getattr(start, name) for name in _GLOBALS), *(value for cost in tiles.values() for value in cost)]
    )

    def costs_of(logs: NDArray[np.float64], digits: int = 12) -> Costs:
        values = [float(f"{value:.{digits}g}") for value in np.exp(logs)]
        own = {key: TileCost(*values[len(_GLOBALS) + width * place :][:width]) for key, place in places.items()}
        return Costs(start.tiles | own, *values[: len(_GLOBALS)])

    def errors(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        costs = costs_of(logs)
        return np.concatenate([np.log(case.predicted(costs) / case.us) for case in cases])

    def slopes(logs: NDArray[np.float64], at: NDArray[np.float64]) -> NDArray[np.float64]:
        """A time depends on one tile's constants alone, so one pass moves the same constant of every tile."""
        found, nudge = np.zeros((len(at), len(logs))), 1e-3
        columns = [np.full(len(at), place) for place in range(len(_GLOBALS))]
        for column in (*columns, *(len(_GLOBALS) + width * owners + field for field in range(width))):
            moved = logs + nudge * np.isin(np.arange(len(logs)), column)
            found[np.arange(len(at)), column] = (errors(moved) - at) / nudge
        return found

    ends = np.cumsum([len(case.us) for case in cases])[:-1]
    # A slow tile's error matters less.
    nearness = np.concatenate([case.weight * (case.us.min() / case.us) ** 3 for case in cases])

    def centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([part - (1 - _ABSOLUTE) * part.mean(0) for part in np.split(values, ends)])

    logs = first
    for _ in range(_ROUNDS):
        at = errors(logs)
        for case, own, weights in zip(cases, np.split(at, ends), np.split(nearness, ends), strict=True):
            weights *= min(case.us[(own + np.log(case.us)).argmin()] / case.us.min(), 1.15) ** _EMPHASIS
        residuals, jacobian = centred(at), centred(slopes(logs, at))
        weighted = jacobian.T * (nearness / np.maximum(np.abs(residuals) / _OUTLIER, 1))
        normal = weighted @ jacobian + _PRIOR * np.eye(len(logs))
        logs = logs - np.linalg.solve(normal, weighted @ residuals + _PRIOR * (logs - first)).clip(-0.3, 0.3) * 0.7
    return costs_of(logs, 4)
