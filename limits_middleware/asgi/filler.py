"""What a streamed answer may send only to keep its connection open, before it has begun to work."""

import re

_FILLER = re.compile(
    rb"""(?:
        \s
      | (?: : | id: | retry: ) [^\n]*+                    # an event's lines with no content
      | data: \ ? (?= \r?\n )
      | event: \ ? (?: ping | heartbeat | keep-?alive ) \r?\n (?: data: [^\n]*+ )?
    )*+""",
    re.VERBOSE,
)
_LONGEST = 4096  # bytes; some servers pad their first comment to get it through a proxy


def is_filler(piece: bytes) -> bool:
    return len(piece) <= _LONGEST and _FILLER.fullmatch(piece) is not None
