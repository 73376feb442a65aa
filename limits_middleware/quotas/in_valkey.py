"""Counts that workers and replicas share, in Valkey or Redis."""

import math
from collections.abc import Sequence
from time import monotonic

try:
    import valkey
    from valkey.exceptions import NoPermissionError, ValkeyError
except ImportError as error:
    raise ImportError(
        "quota_store needs an extra. In a checkout: pip install '.[quota]'"
    ) from error

from limits_middleware.quotas.counts import RESET, Change, Count, digest_of
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.quotas import LARGEST

_KEY_PREFIX = "limits:quota:1:"  # The number is the version of what a key means.
_ROUNDING = 5  # milliseconds

# For each list of changes, ARGV has their number. Then for each change it has the amount, the
# ceiling, a new window's milliseconds, and the most milliseconds that a window may have left for
# an amount to be given back. The answer has each key's count beforehand, and its time left.
_SCRIPT = f"""
local answer, key, at = {{}}, 0, 1
while at <= #ARGV do
  local keys, fits = tonumber(ARGV[at]), true
  for n = 1, keys do
    local left, used = redis.call('PTTL', KEYS[key + n]), 0
    if left > 0 then used = tonumber(redis.call('GET', KEYS[key + n])) else left = 0 end
    fits = fits and used <= tonumber(ARGV[at + 4 * n - 2])
    answer[2 * (key + n) - 1], answer[2 * (key + n)] = used, left
  end
  for n = 1, fits and keys or 0 do
    local name, amount = KEYS[key + n], tonumber(ARGV[at + 4 * n - 3])
    local used, left = answer[2 * (key + n) - 1], answer[2 * (key + n)]
    if amount == {RESET} then
      redis.call('DEL', name)
    elseif left == 0 then
      if amount > 0 then
        redis.call('SET', name, ARGV[at + 4 * n - 3], 'PX', ARGV[at + 4 * n - 1])
      end
    elseif amount > 0 or (amount < 0 and used > 0 and left <= tonumber(ARGV[at + 4 * n])) then
      amount = math.min(math.max(amount, -used), {LARGEST} - used)
      redis.call('INCRBY', name, string.format('%d', amount))
    end
  end
  key, at = key + keys, at + 1 + 4 * keys
end
return answer
"""


class ValkeyCounts:
    def __init__(self, url: str, timeout: float) -> None:
        self.timeout = timeout
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        if url.lower().startswith(("valkeys:", "rediss:")):
            options["ssl_check_hostname"] = True  # The client would take any host's certificate.
        try:
            self._client = valkey.from_url(url, **options)  # type: ignore[no-untyped-call]
            self._client.connection_pool.make_connection()  # This only checks the options.
        except (TypeError, ValueError):  # Their messages could quote the URL.
            raise PolicyError(
                "quota_store: the URL has an option that the client doesn't take."
            ) from None
        self._script = self._client.register_script(_SCRIPT)
        self._password = self._client.get_connection_kwargs().get("password")

    def apply_now(self, changes: Sequence[Change]) -> None:
        """Every call waits for the network."""

    def apply(self, lists: Sequence[Sequence[Change]]) -> list[list[Count]]:
        keys, arguments, now = [], [], monotonic()
        for changes in lists:
            arguments.append(len(changes))
            for key, quota, amount, ceiling, ends in changes:
                keys.append(_KEY_PREFIX + digest_of(key))
                left = int(min(1000 * (ends - now) + _ROUNDING, LARGEST))
                arguments += [amount, ceiling, math.ceil(1000 * quota.window()), left]
        try:
            numbers, now = iter(self._run(keys, arguments)), monotonic()
        except ValkeyError as error:
            cause = str(error).replace(self._password, "...") if self._password else str(error)
            raise type(error)(cause) from None
        return [
            [Count(next(numbers), now + (next(numbers) / 1000 or c.quota.window())) for c in one]
            for one in lists
        ]

    def _run(self, keys: list[str], arguments: list[int]) -> list[int]:
        try:
            return self._script(keys, arguments)  # type: ignore[no-any-return]
        except NoPermissionError:  # For a user who may not SCRIPT LOAD, this loads it too.
            return self._client.eval(_SCRIPT, len(keys), *keys, *arguments)  # type: ignore[no-any-return]
