"""The one thread that owns the engine. Others only put messages in its queue, so nothing that hits them can harm it."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch

from mirgemm.engine.core import Core
from mirgemm.engine.request import Receiver, Request, Update
from mirgemm.stats import Stats


class _Submission(NamedTuple):
    requests: list[Request]
    receiver: Receiver


class _Cancellation(NamedTuple):
    requests: list[Request]
    sample: int | None


class _Pause(NamedTuple):
    begun: threading.Event
    ended: threading.Event


class Engine:
    """Any thread may call these methods. `submit` and `cancel` never wait, and are one atomic put each."""

    def __init__(self, new_core: Callable[[], Core]) -> None:
        self._core, self._new_core = new_core(), new_core
        self._refusal: Callable[[], Exception] | None = None  # set once, when the engine is closed or has failed
        self._exiting = False
        self.hindrance: str | None = None  # why requests fail for now. It is set during a pause.
        self._pausing: threading.Thread | None = None
        self._start()
        atexit.register(self._exit)

    @property
    def stats(self) -> Stats:
        return self._core.stats

    @property
    def error(self) -> Exception | None:
        """Why it takes no more requests."""
        return self._refusal() if self._refusal else None

    def submit(self, requests: Iterable[Request], receiver: Receiver) -> None:
        """Each sample's updates reach `receiver` in order, up to its last one, unless it is cancelled."""
        self._check_caller()
        requests = list(requests)
        if any(each.params.logits_processors or each.prompt_logits is not None for each in requests):
            self._core.worker.streams.follow_caller()
        self._inbox.put(_Submission(requests, receiver))
        if self._refusal:  # the thread may have emptied its queue for the last time
            raise self._refusal()

    def cancel(self, requests: Iterable[Request], sample: int | None = None) -> None:
        """Safe in a finalizer too."""
        self._inbox.put(_Cancellation(list(requests), sample))

    @contextmanager
    def paused(self) -> Iterator[Core]:
        """Waits for the requests that came before, and lends the caller the idle core. Later requests wait."""
        self._check_caller()
        pause = _Pause(threading.Event(), threading.Event())
        try:
            self._inbox.put(pause)
            if not self._refusal:
                pause.begun.wait()
            if self._refusal:
                raise self._refusal()
            self._pausing = threading.current_thread()
            yield self._core
        finally:
            if self._pausing is threading.current_thread():
                self._pausing = None
            pause.ended.set()

    def close(self) -> None:
        """Ends all requests with an error after the current step, and frees the memory."""
        self._refusal = self._refusal or partial(ValueError, "This LLM has been closed.")
        self._inbox.put(None)
        if threading.current_thread() not in (self._thread, self._pausing):
            self._thread.join()
        atexit.unregister(self._exit)

    def _check_caller(self) -> None:
        if self._refusal:
            raise self._refusal()
        if self._process != os.getpid():
            self._start_after_fork()
        if threading.current_thread() is self._thread:
            raise RuntimeError("A logits processor cannot call the LLM that is running it.")
        if threading.current_thread() is self._pausing:
            raise RuntimeError("What yields the tensors of an update cannot call the LLM that is being updated.")

    def _start(self) -> None:
        self._inbox: SimpleQueue[_Submission | _Cancellation | _Pause | None] = SimpleQueue()
        self._backlog: deque[_Submission | _Cancellation | _Pause] = deque()  # a pause, and what came after it
        self._thread = threading.Thread(target=self._serve, name="mirgemm engine", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    def _start_after_fork(self) -> None:
        if self._core.worker.streams.on_gpu:
            raise RuntimeError("CUDA cannot be used after a fork. Make the LLM in the child, or start it with 'spawn'.")
        with _FORK_LOCK:
            if self._process != os.getpid():
                self._core = self._new_core()
                self._start()

    def _exit(self) -> None:
        """Python must not kill the thread inside torch. Callers that still wait are daemons: they need not hear."""
        self._exiting = True
        self.close()

    def _serve(self) -> None:
        core = self._core
        try:
            with torch.no_grad(), core.worker.streams.computing():
                while self._receive(wait=core.is_idle):
                    core.step()
        except BaseException as error:
            self._refusal = self._refusal or partial(_failure, error)
        assert self._refusal
        if not self._exiting:
            core.fail_all(self._refusal)
            while self._backlog or not self._inbox.empty():
                message = self._backlog.popleft() if self._backlog else self._inbox.get()
                if isinstance(message, _Pause):
                    message.begun.set()
                elif isinstance(message, _Submission):
                    with suppress(RuntimeError):
                        message.receiver([Update(request, error=self._refusal()) for request in message.requests])
        with suppress(RuntimeError):  # the GPU may be lost
            core.worker.close()

    def _receive(self, wait: bool) -> bool:
        """Returns whether to go on."""
        for _ in range(self._inbox.qsize() or (wait and not self._backlog)):
            if message := self._inbox.get():
                self._backlog.append(message)
            if isinstance(message, _Cancellation):  # at once for those that run, and again for any in the backlog
                self._cancel(message)
        while self._backlog and not self._refusal:
            if isinstance(message := self._backlog[0], _Submission):
                self._add(message)
            elif isinstance(message, _Cancellation):
                self._cancel(message)
            elif message.ended.is_set():  # its caller was interrupted while it waited
                pass
            elif self._core.is_idle:
                self._core.worker.streams.drain()
                message.begun.set()
                message.ended.wait()
            else:
                break
            self._backlog.popleft()
        return self._refusal is None

    def _cancel(self, cancellation: _Cancellation) -> None:
        for request in cancellation.requests:
            self._core.cancel(request, cancellation.sample)

    def _add(self, submission: _Submission) -> None:
        for request in submission.requests:
            try:
                if self.hindrance:
                    raise RuntimeError(self.hindrance)
                self._core.add(request, submission.receiver)
            except Exception as error:
                with suppress(RuntimeError):
                    submission.receiver([Update(request, error=error)])


_FORK_LOCK = threading.Lock()  # only a forked child ever takes it


def _failure(cause: BaseException) -> RuntimeError:
    error = RuntimeError(f"The engine has failed, and this LLM cannot be used again: {cause!r}")
    error.__cause__ = cause
    return error
