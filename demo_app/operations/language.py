"""Plain rules for English text: sentences, query terms, names and statements."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

_FUNCTION_WORDS = frozenset(
    """a about after all also am an and any are as at be because been before but by can could did do
    does for from had has have he her his how i if in into is it its me my no not of on or our she
    should so than that the their them then there these they this those to us was we were what when
    where which who whom why will with would you your""".split()  # noqa: SIM905
)
_SENTENCE_END = re.compile(r"(?<=[.!?])[ \t]+|(?<=[。！？])|[\r\n\u2028\u2029]+")
_WORD = re.compile(r"\w+(?:-\w+)*|[^\w\s]")
_LONGEST_VERB_PHRASE = 3  # "is part of"


class Terms(NamedTuple):
    words: list[str]
    truncated: bool


def sentences(text: str) -> list[str]:
    return [
        part
        for found in _SENTENCE_END.split(text.removeprefix("\ufeff"))
        if (part := found.strip())
    ]


def terms(query: str, count: int) -> Terms:
    """A query's distinct words. Function words count only if it has no others."""
    words = list(dict.fromkeys(re.findall(r"[\w\u0300-\u036f]+", query.lower())))
    words = [word for word in words if word not in _FUNCTION_WORDS] or words
    return Terms(words[:count], len(words) > count)


def names_and_statements(text: str) -> Iterator[str | tuple[str, str, str]]:
    """Each run of capitalised words, and each ``Subject verb Object`` after both of its names."""
    for sentence in sentences(text):
        words = _WORD.findall(sentence)
        spans: list[tuple[int, int]] = []
        for index, word in enumerate(words):
            if word[0].isupper() and word.lower() not in _FUNCTION_WORDS:
                joins = bool(spans) and spans[-1][1] == index
                spans.append((spans.pop()[0] if joins else index, index + 1))
        named = [(" ".join(words[start:end]), start, end) for start, end in spans]
        yield from (name for name, _, _ in named)
        for (subject, _, end), (target, start, _) in pairwise(named):
            between = [word for word in words[end:start] if word.lower() not in ("a", "an", "the")]
            is_phrase = 0 < len(between) <= _LONGEST_VERB_PHRASE and all(map(str.isalpha, between))
            if is_phrase and (
                between[0] not in _FUNCTION_WORDS or between[0] in ("is", "was", "has")
            ):
                yield subject, "_".join(between).lower(), target
