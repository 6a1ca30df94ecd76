"""A step that verifies drafts, as the engine's thread keeps track of it."""

from dataclasses import dataclass

from mirgemm.engine.generation import Generation
from mirgemm.engine.scheduler import Chunk


@dataclass(slots=True)
class Guess:
    """One sequence in a round. Its rows are its chunk's one, and then one for each draft, if it has any."""

    chunk: Chunk[Generation]
    drafts: list[int]  # ~i stands for `sampled[i]`, which a drafter is about to write
    kind: int  # of draft, for the statistics
    row: int = 0  # the chunk's, whose draw the first draft must equal
    taken: int = 0  # drafts that the host has added to the sequence so far

    @property
    def generation(self) -> Generation:
        return self.chunk.sequence

    @property
    def next_row(self) -> int:
        """The row whose draw is the sequence's next token."""
        return self.row + self.taken
