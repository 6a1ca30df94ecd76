"""Pads steps to a few shapes, so that each shape can have a graph."""

from dataclasses import dataclass

from mirgemm.engine.step import Shape

MOST_GRAPHED_ROWS = 1024  # of a step with prefill. A longer one takes the GPU longer than its launches take the host.
_EXACT_DECODES = 8  # small batches are not padded: a padding row would make an expert layer read more weights


@dataclass(frozen=True)
class Shapes:
    most_sequences: int
    most_rows: int
    graphs: bool
    most_draws: int = 0  # of a step that verifies drafts, which has as many rows

    @property
    def most_padded_sequences(self) -> int:
        return 2 * self.most_sequences + 1

    def choose(self, rows: int, decodes: int, prefills: int) -> tuple[Shape, bool]:
        """The shape for a step with so many rows and sequences of each kind, and whether it gets a graph."""
        if not self.graphs or (prefills and rows > MOST_GRAPHED_ROWS):
            return Shape(rows, decodes + prefills, decodes), False
        if not prefills:
            granule = max(_power_of(2, rows) // 16, _EXACT_DECODES)
            rows = rows if rows <= _EXACT_DECODES else min(rows + -rows % granule, self.most_sequences)
            return Shape(rows, rows, rows), True
        granule = max(_power_of(2, rows) // 16, 16)
        rows = min(rows + -rows % granule, self.most_rows)
        # Spare sequences have no rows, and cost little. The last one takes the spare rows.
        decodes = min(_power_of(4, decodes), rows, self.most_sequences) if decodes else 0
        return Shape(rows, decodes + min(_power_of(8, prefills), self.most_sequences) + 1, decodes), True

    def verifying(self, rows: int, sequences: int) -> Shape:
        if not self.graphs:
            return Shape(rows, sequences, 0, verifies=True)
        if rows > _EXACT_DECODES:
            rows = min(rows + -rows % max(_power_of(2, rows) // 8, _EXACT_DECODES), self.most_draws)
        return Shape(rows, (_power_of(2, sequences) if sequences > 1 else 1) + 1, 0, verifies=True)


def _power_of(base: int, least: int) -> int:
    power = base
    while power < least:
        power *= base
    return power
