"""Counts that workers and replicas share, in Valkey or Redis.

One thread talks to the store, over one connection. It sends all the requests that have gathered
as one script, which checks and charges each atomically. So a burst opens no connections, and the
deadline measures the store, not how busy the event loop is. After a few failures in a row nobody
waits for the store: the thread tries it now and then, until it answers again.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from time import monotonic
from weakref import WeakKeyDictionary

import anyio

try:
    import valkey
except ImportError as error:
    raise ImportError("quota_store needs: pip install 'limits-middleware[quota]'") from error

from limits_middleware.capacity.quotas.counts import Charge, Count
from limits_middleware.loops import running_loop
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.quotas import Quota

_KEY_PREFIX = "limits:quota:1:"  # the number is the version of what a key means
_MOST_IN_ONE_CALL = 200
_FAILURES_IN_A_ROW = 3
_STUCK = 4  # times the deadline
_PATIENCE = 1.6  # times the deadline: a request may have to wait for the call before its own

# For each request, ARGV has its number of keys and whether it may overdraw; then for each key the
# amount, the quota and the period. The answer has each key's count beforehand, and its time left.
_SCRIPT = """
local answer, key, at = {}, 0, 1
while at <= #ARGV do
  local keys, fits = tonumber(ARGV[at]), true
  for n = 1, keys do
    local left, used = redis.call('PTTL', KEYS[key + n]), 0
    if left > 0 then used = tonumber(redis.call('GET', KEYS[key + n])) else left = 0 end
    fits = fits and used + ARGV[at + 3 * n - 1] <= tonumber(ARGV[at + 3 * n])
    answer[2 * (key + n) - 1], answer[2 * (key + n)] = used, left
  end
  for n = 1, (fits or ARGV[at + 1] == '1') and keys or 0 do
    if answer[2 * (key + n)] > 0 then
      redis.call('INCRBY', KEYS[key + n], ARGV[at + 3 * n - 1])
    else
      redis.call('SET', KEYS[key + n], ARGV[at + 3 * n - 1], 'EX', ARGV[at + 3 * n + 1])
    end
  end
  key, at = key + keys, at + 2 + 3 * keys
end
return answer
"""


@dataclass(slots=True)
class _Question:
    charges: Sequence[Charge]
    overdraw: bool
    wake: Callable[[], object]
    answer: list[Count] | None = None
    deadline: float = math.inf
    """After this nobody waits for the answer."""


class Store:
    """``tell`` is called with the cause when the store fails, and None once it is back."""

    def __init__(
        self, url: str, timeout: float, pause: float, tell: Callable[[str | None], None]
    ) -> None:
        try:
            client = valkey.from_url(url, socket_timeout=timeout, socket_connect_timeout=timeout)  # type: ignore[no-untyped-call]
            client.connection_pool.make_connection()  # it connects later, but checks options now
        except (TypeError, ValueError):  # their messages could quote the URL
            raise PolicyError(
                "quota_store: the URL has an option that the client doesn't take."
            ) from None
        self._script = client.register_script(_SCRIPT)
        self._password = client.get_connection_kwargs().get("password")
        self._timeout, self._pause, self._tell = timeout, pause, tell
        self._thread = ThreadPoolExecutor(1, "limits-quota")
        self._questions: deque[_Question] = deque()
        self._interrupted: WeakKeyDictionary[object, tuple[_Question, anyio.Event]] = (
            WeakKeyDictionary()
        )
        self._failures, self._next_try, self._calling_since = 0, 0.0, math.inf

    async def charge(
        self, charges: Sequence[Charge], overdraw: bool, asker: object
    ) -> list[Count] | None:
        """The counts as they were before this charge, or None if the store didn't say in time."""
        if monotonic() - self._calling_since > _STUCK * self._timeout:
            return None  # the thread is stuck where no deadline applies, such as in a DNS look-up
        if self._failures >= _FAILURES_IN_A_ROW:
            if monotonic() >= self._next_try:
                self._next_try = math.inf  # until this try has ended
                self._thread.submit(self._try_again)
            return None
        asked = self._interrupted.get(asker)
        if asked is None or asked[0].charges != charges:
            answered, deadline = anyio.Event(), monotonic() + _PATIENCE * self._timeout
            question = _Question(
                charges,
                overdraw,
                partial(running_loop().call_soon_threadsafe, answered.set),
                deadline=deadline,
            )
            asked = self._interrupted[asker] = question, answered
            self._questions.append(question)
            self._thread.submit(self._ask)
        question, answered = asked
        if not answered.is_set():
            with anyio.move_on_after(question.deadline - monotonic()):
                await answered.wait()
        self._interrupted.pop(asker, None)
        return question.answer

    def _ask(self) -> None:
        gathered = [
            self._questions.popleft() for _ in range(min(len(self._questions), _MOST_IN_ONE_CALL))
        ]
        wanted = [question for question in gathered if question.deadline > monotonic()]
        if wanted and self._failures < _FAILURES_IN_A_ROW:
            self._call(wanted)
        for question in wanted:
            with suppress(RuntimeError):  # its event loop has closed
                question.wake()

    def _try_again(self) -> None:
        # A real charge, since a store that is full or read-only would still answer a ping.
        probe = Charge(("probe", True, "", "requests", 1), Quota(1, "requests", 1, ""), 1)
        self._call([_Question([probe], True, int)])

    def _call(self, questions: Sequence[_Question]) -> None:
        keys, arguments = [], []
        for question in questions:
            arguments += [len(question.charges), int(question.overdraw)]
            for key, quota, amount in question.charges:
                keys.append(_KEY_PREFIX + blake2b(repr(key).encode(), digest_size=16).hexdigest())
                arguments += [amount, int(quota.amount), quota.seconds]
        self._calling_since = monotonic()
        try:
            numbers = iter(self._script(keys, arguments))
            for question in questions:
                question.answer = [
                    Count(next(numbers), next(numbers) / 1000 or charge.quota.seconds)
                    for charge in question.charges
                ]
        except Exception as error:  # whatever it is, the service goes on
            self._failed(f"{type(error).__name__}: {error}")
        else:
            if self._failures >= _FAILURES_IN_A_ROW:
                self._tell(None)
            self._failures = 0
        finally:
            self._calling_since = math.inf

    def _failed(self, cause: str) -> None:
        self._next_try = monotonic() + self._pause
        self._failures += 1
        if self._failures == _FAILURES_IN_A_ROW:
            self._tell(cause.replace(self._password, "...") if self._password else cause)
