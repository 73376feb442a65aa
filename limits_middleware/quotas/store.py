"""Asking for counts that are kept outside this process, so that no failure there stops a request.

One thread talks to the store. It sends all the questions that have gathered in one call, so a burst
opens no connections, and the deadline measures the store, not how busy the event loop is. After a
few failures in a row nobody waits for the store: the thread tries it now and then, until it is
back.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Protocol

import anyio

from limits_middleware.loops import running_loop
from limits_middleware.quotas.counts import Change, Count
from limits_middleware.rules.quotas import Quota

_MOST_IN_ONE_CALL = 200
_FAILURES_IN_A_ROW = 3
_STUCK = 4  # times the timeout
_PATIENCE = 1.6  # times the timeout: a request may have to wait for the call before its own


class Backend(Protocol):
    """Both methods make a list of changes atomically, and give the counts from before it."""

    timeout: float

    def apply_now(self, changes: Sequence[Change]) -> list[Count] | None:
        """None means that it would have to wait, or failed."""

    def apply(self, lists: Sequence[Sequence[Change]]) -> list[list[Count]]:
        """It may wait, and raises an exception that can be logged."""


@dataclass(slots=True)
class Question:
    changes: Sequence[Change]
    answer: list[Count] | None = None
    deadline: float = math.inf
    """After this nobody waits for the answer."""
    answered: anyio.Event | None = None
    wake: Callable[[], object] | None = None

    async def wait(self) -> list[Count] | None:
        """None means that the store didn't say in time. If it is cancelled, it can be repeated."""
        if self.answered is not None and not self.answered.is_set():
            with anyio.move_on_after(self.deadline - monotonic()):
                await self.answered.wait()
        return self.answer


class Store:
    """``tell`` is called with the cause when the store fails, and with None once it is back."""

    def __init__(self, backend: Backend, pause: float, tell: Callable[[str | None], None]) -> None:
        self._backend, self._pause, self._tell = backend, pause, tell
        self._thread = ThreadPoolExecutor(1, "limits-quota")
        self._questions: deque[Question] = deque()
        self._failures, self._next_try, self._calling_since = 0, 0.0, math.inf

    def ask(self, changes: Sequence[Change], *, will_wait: bool = True) -> Question:
        """Unless it ``will_wait`` for the answer, any thread may call this."""
        question, now = Question(changes), monotonic()
        if now - self._calling_since > _STUCK * self._backend.timeout:
            return question  # The thread is stuck where no timeout applies, as in a DNS look-up.
        if self._failures >= _FAILURES_IN_A_ROW:
            if now >= self._next_try:
                self._next_try = math.inf  # until this try has ended
                self._thread.submit(self._try_again)
            return question
        if not self._questions and self._calling_since == math.inf:  # It must not overtake.
            question.answer = self._backend.apply_now(changes)
        if question.answer is None:
            if will_wait:
                question.answered = answered = anyio.Event()
                question.deadline = now + _PATIENCE * self._backend.timeout
                question.wake = partial(running_loop().call_soon_threadsafe, answered.set)
            self._questions.append(question)
            self.afterwards(self._answer)
        return question

    def afterwards(self, call: Callable[[], object]) -> None:
        """Call it in the store's thread, once the questions so far have had their answers."""
        with suppress(RuntimeError):  # The interpreter is ending.
            self._thread.submit(call)

    def _answer(self) -> None:
        self._calling_since = now = monotonic()
        count = min(len(self._questions), _MOST_IN_ONE_CALL)
        gathered = [self._questions.popleft() for _ in range(count)]
        wanted = [question for question in gathered if question.deadline > now]
        if wanted and self._failures < _FAILURES_IN_A_ROW:
            self._call(wanted)
        self._calling_since = math.inf
        for question in wanted:
            if question.wake is not None:
                with suppress(RuntimeError):  # Its event loop has closed.
                    question.wake()

    def _try_again(self) -> None:
        # It is a real change, since a store that is full or read-only could still be read.
        probe = Change(("probe", True, "", "requests", 1), Quota(1, "requests", 1, ""), 1)
        self._call([Question([probe])])

    def _call(self, questions: Sequence[Question]) -> None:
        try:
            answers = self._backend.apply([question.changes for question in questions])
        except Exception as error:  # Whatever it is, the service goes on.
            self._next_try = monotonic() + self._pause
            self._failures += 1
            if self._failures == _FAILURES_IN_A_ROW:
                self._tell(f"{type(error).__name__}: {error}")
            return
        for question, answer in zip(questions, answers, strict=True):
            question.answer = answer
        if self._failures >= _FAILURES_IN_A_ROW:
            self._tell(None)
        self._failures = 0
