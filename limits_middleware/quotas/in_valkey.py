"""Counts that workers and replicas share, in Valkey or Redis."""

import math
import time
from collections.abc import Sequence
from hashlib import sha1
from typing import Any
from urllib.parse import parse_qs, urlsplit

try:
    import valkey
    from valkey.exceptions import NoScriptError, ValkeyError
except ImportError as error:
    raise ImportError(
        "quota_store needs an extra. In a checkout: pip install '.[quota]'"
    ) from error

from limits_middleware.quotas.counts import Change, Count, digest_of
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.quotas import LARGEST

_KEY_PREFIX = "limits:quota:1:"  # The number is the version of what a key means.
_CALL_KEPT_FOR = 86_400  # seconds; a call is made only once, unless it is repeated later than this

# KEYS[1] has the caller's latest call, as its number and its answer, and ARGV[1] is this call's
# number. Then for each list of changes ARGV has their count, and for each change the amount, the
# ceiling, whether it is a reservation, and a new window's milliseconds. The answer has each key's
# count beforehand, and its milliseconds left.
_SCRIPT = f"""
local function whole(number) return string.format('%d', number) end
local number, answer = string.match(redis.call('GET', KEYS[1]) or '0 ', '^(%d+) (.*)$')
if tonumber(number) >= tonumber(ARGV[1]) then return answer end

local counts, answers, key, at = {{}}, {{}}, 1, 2
while at <= #ARGV do
  local changes, fits, previous = tonumber(ARGV[at]), true, 0
  for n = 1, changes do
    local name, given = KEYS[key + n], at + 4 * n - 3
    if not counts[name] then
      local left = math.max(redis.call('PTTL', name), 0)
      local used = left > 0 and tonumber(redis.call('GET', name)) or 0
      counts[name] = {{stored = used, used = used, left = left}}
    end
    local count = counts[name]
    if count.used == 0 then count.left = tonumber(ARGV[given + 3]) end
    fits = fits and count.used + previous * ARGV[given + 2] <= tonumber(ARGV[given + 1])
    previous = count.used
    answers[#answers + 1] = whole(count.used) .. ' ' .. whole(count.left)
  end
  for n = 1, fits and changes or 0 do
    local count = counts[KEYS[key + n]]
    count.used = math.min(math.max(count.used + ARGV[at + 4 * n - 3], 0), {LARGEST})
  end
  key, at = key + changes, at + 1 + 4 * changes
end

answer = table.concat(answers, ' ')
redis.call('SET', KEYS[1], ARGV[1] .. ' ' .. answer, 'EX', {_CALL_KEPT_FOR})
for name, count in pairs(counts) do
  if count.used == count.stored then
  elseif count.used == 0 then redis.call('SET', name, 0, 'PX', 1)
  elseif count.stored == 0 then redis.call('SET', name, whole(count.used), 'PX', whole(count.left))
  else redis.call('INCRBY', name, whole(count.used - count.stored)) end
end
return answer
"""
_DIGEST = sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


class ValkeyCounts:
    def __init__(self, url: str, timeout: float) -> None:
        self.timeout = timeout
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        parts = urlsplit(url)
        is_verified = parse_qs(parts.query).get("ssl_cert_reqs") != ["none"]
        if parts.scheme in ("valkeys", "rediss") and is_verified:
            options["ssl_check_hostname"] = True  # The client would take any host's certificate.
        try:
            self._client = valkey.from_url(url, **options)  # type: ignore[no-untyped-call]
            self._client.connection_pool.make_connection()  # This only checks the options.
        except (TypeError, ValueError, ValkeyError):  # Their messages could quote the URL.
            raise PolicyError(
                "quota_store: the URL has an option that the client doesn't take."
            ) from None
        self._password = self._client.get_connection_kwargs().get("password")

    def apply_now(self, changes: Sequence[Change]) -> None:
        """Every call waits for the network."""

    def apply(
        self, lists: Sequence[Sequence[Change]], caller: str, number: int
    ) -> list[list[Count]]:
        keys = [f"{_KEY_PREFIX}caller:{caller}"]
        arguments = [number]
        now = time.time()
        for changes in lists:
            arguments.append(len(changes))
            for change in changes:
                keys.append(_KEY_PREFIX + digest_of(change.key))
                window = math.ceil(1000 * (change.quota.window_end(now) - now))
                arguments += [
                    int(change.amount),
                    change.ceiling,
                    int(change.is_reservation),
                    window,
                ]
        try:
            numbers = map(int, self._run(keys, arguments).split())
        except ValkeyError as error:
            # After a failover, this connection may still lead to the old primary.
            self._client.connection_pool.disconnect()
            cause = str(error).replace(self._password, "...") if self._password else str(error)
            raise type(error)(cause) from None
        return [[Count(next(numbers), now + next(numbers) / 1000) for _ in one] for one in lists]

    def _run(self, keys: list[str], arguments: list[int]) -> Any:
        try:
            return self._client.evalsha(_DIGEST, len(keys), *keys, *arguments)
        except NoScriptError:
            return self._client.eval(_SCRIPT, len(keys), *keys, *arguments)
