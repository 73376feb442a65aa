"""What a wrong policy, or a wrong command, raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class PolicyError(ValueError):
    """A policy can't be built. The message gives the place and what to change."""


class UsageError(Exception):
    """A command can't do what it was asked. It is printed without a traceback."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put ``place`` in front of any PolicyError from the block."""
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{place}: {error}") from None


def unknown(kind: str, given: object, known: Iterable[str]) -> PolicyError:
    """The error for a mistyped word, with the nearest valid spelling."""
    spellings = {word.lower(): word for word in known}
    message = f"unknown {kind} {given!r}."
    close = get_close_matches(str(given).lower(), spellings, n=1)
    if close:
        message += f" Did you mean {spellings[close[0]]!r}?"
    elif len(spellings) < 30:
        message += f" Use one of: {', '.join(spellings.values())}."
    return PolicyError(message)


def suggestion(given: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, if one of ``known`` is spelled nearly like ``given``."""
    close = get_close_matches(given, known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
