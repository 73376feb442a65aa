"""Plain rules for text: query terms in any script; sentences, names and statements in English."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from demo_app.store.words import HAN_AND_HANGUL, KANA, THAI_AND_ITS_KIN, plain

_FUNCTION_WORDS = frozenset(
    """a about after all also am an and any are as at be because been before but by can could did do
    does for from had has have he her his how i if in into is it its me my no not of on or our she
    should so than that the their them then there these they this those to us was we were what when
    where which who whom why will with would you your""".split()  # noqa: SIM905
)
_SENTENCE_END = re.compile(r"(?<=[.!?])[ \t]+|(?<=[。！？])|[\r\n\u2028\u2029]+")
_TITLES = frozenset(("Dr", "Mr", "Mrs", "Ms", "Prof", "St", "Mt"))
_TITLE = re.compile(r"\b(?:Dr|Mr|Mrs|Ms|Prof)\. ")
_LETTERED = frozenset("plan option vitamin type model team appendix phase grade class".split())  # noqa: SIM905
_NAME_BEFORE = re.compile(r"[A-Za-z]+ \Z")
_MONTHS = frozenset("jan feb mar apr jun jul aug sep sept oct nov dec".split())  # noqa: SIM905
_SHORTENED = frozenset("inc ltd co corp jr sr etc no fig approx dept a.m p.m ph.d".split())  # noqa: SIM905
_LAST_WORD = re.compile(r"(?<![\w.])([A-Za-z][A-Za-z.]*)\.\Z")
_NEXT_WORD = re.compile(r"[(\"']?(\w{1,12})")
_INITIALS = re.compile(r"[A-Z](?:\.[A-Z])*")
_JOINED = HAN_AND_HANGUL + KANA + THAI_AND_ITS_KIN
_TERM = re.compile(rf"((?:\w(?<![{_JOINED}])|[^\x00-\x7f{_JOINED}])+)|([{_JOINED}]+)")
# Overlapping, and longer where a script has few characters.
_PIECE = re.compile(
    rf"(?=([{THAI_AND_ITS_KIN}]{{4}}|[{KANA}]{{3}}|[{HAN_AND_HANGUL}].|.[{HAN_AND_HANGUL}]))"
)
_HAN = re.compile("[\u4e00-\u9fff]")  # one may be a word, which is the last thing to try
_PARTICLES = re.compile("[我你他她它们的了是在有和吗呢这那个私のはがをにともでへ]+")
_LONGEST_JOINED_WORD = 24
_WORD = re.compile(r"\w+(?:-\w+)*|[^\w\s]")
_LONGEST_VERB_PHRASE = 3  # "is part of"


class Terms(NamedTuple):
    words: list[str]
    truncated: bool


def sentences(text: str) -> list[str]:
    text = text.removeprefix("\ufeff")
    start = 0
    parts = []
    for gap in _SENTENCE_END.finditer(text):
        if not _is_after_an_abbreviation(text, gap):
            parts.append(text[start : gap.start()])
            start = gap.end()
    return [part for found in (*parts, text[start:]) if (part := found.strip())]


def _is_after_an_abbreviation(text: str, gap: re.Match[str]) -> bool:
    last = _LAST_WORD.search(text, max(gap.start() - 12, 0), gap.start())
    following = _NEXT_WORD.match(text, gap.end())
    if not last or not following or not gap[0].startswith((" ", "\t")):
        return False
    word = last[1].lower()
    next_word = following[1]
    if word in ("e.g", "i.e", "vs", "cf"):
        return True
    # "J. Smith" goes on. "Main St. He" doesn't, and nor does "Plan B. Carol".
    follows_a_name = _NAME_BEFORE.search(text, max(last.start() - 20, 0), last.start())
    if next_word[0].isupper() and (last[1] in _TITLES or _INITIALS.fullmatch(last[1])):
        ends_a_name = (
            follows_a_name and len(word) == 1 and follows_a_name[0].lower().strip() in _LETTERED
        )
        return not ends_a_name and next_word.lower() not in _FUNCTION_WORDS
    if last[1] in _TITLES or _INITIALS.fullmatch(last[1]):
        return True
    return (word in _SHORTENED or word in _MONTHS) and not next_word[0].isupper()


def terms(query: str, count: int, is_known: Callable[[str], bool] = lambda term: False) -> Terms:
    """A query's distinct words. Function words count only if it has no others.

    A run of a script without spaces is one word if it ``is_known``. Otherwise it may be a whole
    question, so each few characters of it are a word.
    """
    words: dict[str, None] = {}
    for word, joined in _TERM.findall(plain(query).lower()):
        may_be_one = len(words) <= count and len(joined) <= _LONGEST_JOINED_WORD
        if word or (may_be_one and joined not in words and is_known(joined)):
            words[word or joined] = None
        elif joined not in words:
            pieces = _PIECE.findall(joined) or [joined]
            between = _PARTICLES.split(joined)
            if len(between) > 1 and any(between):
                # A character between two of these is a word, and a piece of only these is none.
                pieces = [piece for piece in pieces if not _PARTICLES.fullmatch(piece)]
                pieces += [part for part in between if _HAN.fullmatch(part)]
            is_unheard = may_be_one and not any(map(is_known, pieces))
            words |= dict.fromkeys(
                [*pieces, *(_HAN.findall(joined) if is_unheard and len(joined) > 3 else ())]
            )
    kept = [word for word in words if word not in _FUNCTION_WORDS] or [*words]
    return Terms(kept[:count], len(kept) > count)


def bare_name(name: str) -> str:
    """ "Dr. Smith" and "Acme Inc." as the graph has them."""
    return _TITLE.sub("", name.title()).replace(".", " ")


def names_and_statements(text: str) -> Iterator[str | tuple[str, str, str]]:
    """Each run of capitalised words, and each ``Subject verb Object`` after both of its names."""
    for sentence in sentences(text):
        # Inside a sentence, a full stop ends an abbreviation.
        words = _WORD.findall(_TITLE.sub("", sentence).replace(". ", " "))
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
