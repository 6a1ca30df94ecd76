"""A step that verifies drafts, as the engine's thread keeps track of it."""

from dataclasses import dataclass

from mirgemm.engine.generation import Generation
from mirgemm.engine.scheduler import Chunk


@dataclass(slots=True)
class Guess:
    """One sequence in a round. Its rows are those of its chunk, and then one for each draft, if it has any."""

    chunk: Chunk[Generation]
    drafts: list[int]  # ~i stands for `sampled[i]`, which a drafter is about to write
    kind: int  # of draft, for the statistics
    row: int = 0  # the last of the chunk, whose draw the first draft must equal
    kept: int = 0

    @property
    def generation(self) -> Generation:
        return self.chunk.sequence

    @property
    def next_row(self) -> int:
        """The row whose draw is the sequence's next token."""
        return self.row + self.kept
