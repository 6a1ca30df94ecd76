"""Which tasks each replica gets, and what becomes of those that a dead one had. It knows nothing of Ray."""

from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from mirgemm.batch.task import Result, Task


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
        self._suspects: deque[list[Task]] = deque()

    def is_busy(self, replica: Hashable) -> bool:
        return replica in self._hands and bool(self._hands[replica].tasks)

    def deal(self, replica: Hashable, capacity: int) -> list[Task]:
        """New tasks for a replica that is to have at most `capacity` unfinished."""
        if not self.is_busy(replica):
            self._hands[replica] = _Hand(are_suspects=bool(self._suspects))
        hand = self._hands[replica]
        if self._suspects or hand.are_suspects:  # a replica that is busy finishes first
            tasks = [] if hand.tasks else self._suspects.popleft()
        else:
            tasks = list(islice(self._unread, capacity - len(hand.tasks)))
        hand.tasks |= {task.line.place: task for task in tasks}
        return tasks

    def finished(self, replica: Hashable, results: Iterable[Result]) -> None:
        for result in results:
            del self._hands[replica].tasks[result.place]

    def died(self, replica: Hashable) -> list[Result]:
        hand = self._hands.pop(replica, _Hand())
        tasks = list(hand.tasks.values())
        if hand.are_suspects and len(tasks) == 1:
            with suppress(ValueError):
                tasks[0].read()  # for its id
            return [tasks[0].result(ValueError("A replica died each time that it ran this request, also alone."))]
        self._suspects += filter(None, (tasks[::2], tasks[1::2]))
        return []
