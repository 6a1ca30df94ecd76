"""Keeps one engine busy with tasks, and gives their results as they finish. A bad task harms no other."""

from collections.abc import Generator, Iterable
from itertools import islice

from mirgemm import LLM, Answer, Completion
from mirgemm.batch.task import Result, Task
from mirgemm.devices import OutOfMemory

_BATCHES_SUBMITTED = 2  # one that runs, and one that waits to take its places


class Answerer:
    def __init__(self, llm: LLM) -> None:
        self.llm, self.session = llm, llm.session()
        self.capacity = _BATCHES_SUBMITTED * llm.max_num_seqs  # of unfinished tasks
        self._answers: dict[Task, list[Answer]] = {}
        self._tasks: dict[Answer, Task] = {}

    @property
    def room(self) -> int:
        return self.capacity - len(self._answers)

    def exchange(self, tasks: Iterable[Task]) -> list[Result]:
        """Starts these tasks, and waits for some results. It gives none only when no task is unfinished."""
        results = []
        for task in tasks:
            try:
                task.read()
                self._answers[task] = task.start(self.llm, self.session)
            except ValueError as error:
                results.append(task.result(error))
            else:
                self._tasks |= dict.fromkeys(self._answers[task], task)
        while self._answers and not results:
            for answer in self.session.wait():
                owner = self._tasks.pop(answer, None) if answer.done else None
                if owner and not any(each in self._tasks for each in self._answers[owner]):
                    results.append(owner.result(self._outcome(self._answers.pop(owner))))
        return results

    def _outcome(self, answers: list[Answer]) -> list[Completion] | ValueError:
        """A request's own fault is its result. Any other error ends the run, so that it can be resumed."""
        try:
            return [answer.result() for answer in answers]
        except ValueError as error:
            if isinstance(error, OutOfMemory) or self.llm.error:
                raise
            return error


def answer_tasks(llm: LLM, tasks: Iterable[Task]) -> Generator[Result, None, None]:
    """In the order in which they finish, taking tasks only as fast as the engine has use for them."""
    answerer, unread = Answerer(llm), iter(tasks)
    with answerer.session:
        while results := answerer.exchange(islice(unread, answerer.room)):
            yield from results
