"""Which tasks each replica gets, and what becomes of those that a dead one had. It knows nothing of Ray."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from mirgemm.batch.task import Result, Task

DEADLY = "A replica died each time that it ran this request, also alone."
_CONVICTIONS = 3  # with no success between; past them, the fault is taken to be the replicas' own


@dataclass
class _Hand:
    tasks: dict[int, Task] = field(default_factory=dict)  # by their places
    are_suspects: bool = False


class Dealer:
    """A dead replica's tasks are suspects. They run again in two halves, each alone on a replica, and so on.

    A suspect that kills a replica by itself gets an error. A death by chance costs only the work that was lost.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._unread = iter(tasks)
        self._hands: dict[Hashable, _Hand] = {}
        self._suspects: list[list[Task]] = []  # the smallest groups are last, and go first
        self._convictions = 0

    def is_busy(self, replica: Hashable) -> bool:
        return replica in self._hands and bool(self._hands[replica].tasks)

    def deal(self, replica: Hashable, capacity: int) -> list[Task]:
        """New tasks for a replica that is to have at most `capacity` unfinished."""
        if not self.is_busy(replica):
            self._hands[replica] = _Hand(are_suspects=bool(self._suspects))
        hand = self._hands[replica]
        if self._suspects or hand.are_suspects:  # a replica that is busy finishes first
            tasks = [] if hand.tasks else self._suspects.pop()
        else:
            tasks = list(islice(self._unread, capacity - len(hand.tasks)))
        hand.tasks |= {task.line.place: task for task in tasks}
        return tasks

    def finished(self, replica: Hashable, results: Iterable[Result]) -> None:
        for result in results:
            del self._hands[replica].tasks[result.place]
            if not result.failed:
                self._convictions = 0

    def died(self, replica: Hashable) -> list[Result]:
        hand = self._hands.pop(replica, _Hand())
        tasks = list(hand.tasks.values())
        if hand.are_suspects and len(tasks) == 1:
            self._convictions += 1
            if self._convictions > _CONVICTIONS:
                raise ChildProcessError(
                    f"Replicas died of {self._convictions} requests in a row, with no success between. The results so "
                    "far are kept: once the cause is mended, run the same command with --retry-errors."
                )
            with suppress(ValueError):
                tasks[0].read()  # for its id
            return [tasks[0].result(ValueError(DEADLY))]
        self._suspects += filter(None, (tasks[1::2], tasks[::2]))
        return []
