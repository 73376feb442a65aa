"""Getting each change to a store exactly once, so that no failure there stops or miscounts a call.

One thread talks to the store. It sends all that has gathered in one call, so a burst opens no
connections. There are two kinds of thing to send:

    a question   Changes that are made only if they fit. A request waits for the answer, but not
                 for long. If it stops waiting, whatever its question turns out to do is undone.
    a debt       An amount that is to be added, whatever the count is. Nobody waits for it.

A call that fails may have been carried out all the same. So it is repeated, under the same number,
until it has an answer, and the store makes no numbered call twice. After a few failures in a row
nobody waits for the store: requests go by this process's own counts, and leave debts.
"""

import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import anyio

from limits_middleware.loops import running_loop
from limits_middleware.quotas.counts import Change, Count, Key, fit

_MOST_IN_ONE_CALL = 200  # debts, and as many questions
_FAILURES_IN_A_ROW = 3
_PATIENCE = 1.6  # times the timeout: a request may have to wait for the call before its own


class Backend(Protocol):
    """Both methods make a list of changes atomically, and give the counts from before it."""

    timeout: float

    def apply_now(self, changes: Sequence[Change]) -> list[Count] | None:
        """None means that it would have to wait, or failed, and has changed nothing."""

    def apply(
        self, lists: Sequence[Sequence[Change]], caller: str, number: int
    ) -> list[list[Count]]:
        """It may wait, and raises an exception that can be logged. It is safe to repeat."""


@dataclass(slots=True, eq=False)
class Question:
    changes: Sequence[Change]
    answer: list[Count] | None = None
    is_withdrawn: bool = False
    deadline: float = -math.inf
    answered: anyio.Event | None = None
    wake: Callable[[], object] | None = None

    async def wait(self) -> None:
        """Until it has an answer, or the store is too late. It is safe to cancel and repeat."""
        if self.answered is not None and self.answer is None:
            with anyio.move_on_after(self.deadline - time.monotonic()):
                await self.answered.wait()


class Debt(NamedTuple):
    change: Change
    ends: float
    """The end of the window that it belongs to. After that it is dropped."""


class _Call(NamedTuple):
    number: int
    debts: list[Change]
    questions: list[Question]


class Store:
    """``tell`` is called with the cause when the store fails, and with None once it is back."""

    def __init__(
        self, backend: Backend, pause: float, most_debts: int, tell: Callable[[str | None], None]
    ) -> None:
        self._backend = backend
        self._pause = pause
        self._most_debts = most_debts
        self._tell = tell
        self._name = secrets.token_hex(8)
        self._thread = ThreadPoolExecutor(1, "limits-quota")
        self._lock = threading.RLock()
        self._questions: dict[Question, None] = {}
        self._debts: dict[Key, Debt] = {}
        self._call: _Call | None = None
        """The one that is under way, or is to be repeated."""
        self._calls = 0
        self._failures = 0
        self._called_at = math.inf
        self._is_sending = False
        """The thread is at work, or will be once its pause is over."""

    def ask(self, changes: Sequence[Change]) -> Question:
        """Use the question's answer, or else ``withdraw`` it."""
        question = Question(changes)
        now = time.monotonic()
        patience = _PATIENCE * self._backend.timeout
        # The thread can be stuck where no timeout applies, as in a DNS look-up.
        if self._failures >= _FAILURES_IN_A_ROW or now - self._called_at > 2 * patience:
            return question
        if not self._is_sending:  # It must not overtake.
            question.answer = self._backend.apply_now(changes)
        if question.answer is None:
            question.answered = answered = anyio.Event()
            question.deadline = now + patience
            question.wake = partial(running_loop().call_soon_threadsafe, answered.set)
            with self._lock:
                self._questions[question] = None
                self._start_sending()
        return question

    def withdraw(self, question: Question) -> None:
        with self._lock:
            question.is_withdrawn = True
            self._questions.pop(question, None)
            if question.answer is not None:
                self._undo(question.changes, question.answer)

    def _undo(self, changes: Sequence[Change], counts: Sequence[Count]) -> None:
        made = zip(changes, counts, strict=True) if fit(changes, counts) else ()
        self.owe([Debt(one.by(-one.amount), count.ends) for one, count in made if one.amount > 0])

    def owe(self, debts: Sequence[Debt]) -> None:
        """It never waits, and any thread may call it."""
        changes = [debt.change for debt in debts]
        if not debts or (not self._is_sending and self._backend.apply_now(changes)):
            return
        with self._lock:
            for change, ends in debts:
                earlier = self._debts.pop(change.key, None)
                amount = change.amount
                if earlier is not None and earlier.ends > time.time():
                    amount += earlier.change.amount
                if amount and len(self._debts) < self._most_debts:
                    self._debts[change.key] = Debt(change.by(amount), ends)
            self._start_sending()

    async def flush(self) -> None:
        """Give the debts one more chance, since the process is about to end."""
        if self._is_sending:
            sending = self._thread.submit(self._send)
            with anyio.move_on_after(max(_FAILURES_IN_A_ROW * self._backend.timeout, 1)):
                while not sending.done():
                    await anyio.sleep(0.005)

    # The thread

    def _start_sending(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self._resume()

    def _resume(self) -> None:
        with suppress(RuntimeError):  # The interpreter is ending.
            self._thread.submit(self._send)

    def _send(self) -> None:
        while (call := self._next_call()) is not None:
            lists = [call.debts, *(question.changes for question in call.questions)]
            self._called_at = time.monotonic()
            try:
                answers = self._backend.apply(lists, self._name, call.number)
            except Exception as error:  # Whatever it is, the service goes on.
                self._failures += 1
                if self._failures >= _FAILURES_IN_A_ROW:
                    return self._pause_after(call, error)
            else:
                self._deliver(call, answers[1:])
            finally:
                self._called_at = math.inf
        return None

    def _next_call(self) -> _Call | None:
        with self._lock:
            if self._call is None and (self._debts or self._questions):
                debts = [self._debts.pop(key) for key in [*islice(self._debts, _MOST_IN_ONE_CALL)]]
                # An answer must include all that we owe.
                questions = [*islice(self._questions, 0 if self._debts else _MOST_IN_ONE_CALL)]
                for question in questions:
                    del self._questions[question]
                self._calls += 1
                due = [debt.change for debt in debts if debt.ends > time.time()]
                self._call = _Call(self._calls, due, questions)
            self._is_sending = self._call is not None
            return self._call

    def _deliver(self, call: _Call, answers: Sequence[list[Count]]) -> None:
        with self._lock:
            self._call = None
            for question, answer in zip(call.questions, answers, strict=True):
                if question.is_withdrawn:
                    self._undo(question.changes, answer)
                else:
                    question.answer = answer
        _wake(call.questions)
        if self._failures >= _FAILURES_IN_A_ROW:
            self._tell(None)
        self._failures = 0

    def _pause_after(self, call: _Call, error: Exception) -> None:
        if self._failures == _FAILURES_IN_A_ROW:
            self._tell(f"{type(error).__name__}: {error}")
        _wake([*call.questions, *self._questions])
        timer = threading.Timer(self._pause, _call_if_alive, [weakref.WeakMethod(self._resume)])
        timer.daemon = True
        with suppress(RuntimeError):  # The interpreter is ending.
            timer.start()


def _call_if_alive(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """A store that nobody uses any more shouldn't go on trying."""
    call = method()
    if call is not None:
        call()


def _wake(questions: Iterable[Question]) -> None:
    for question in questions:
        if question.wake is not None and not question.is_withdrawn:
            with suppress(RuntimeError):  # Its event loop has closed.
                question.wake()
