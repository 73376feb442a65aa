"""A Django project's URL patterns, as matches."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from limits_middleware.apps.layers import framework_of, innermost
from limits_middleware.policy.matching import Match
from limits_middleware.rules.errors import PolicyError


def django_routes(app: object) -> list[str]:
    """One for each view, with all of its paths. It has no method, since a view gets them all."""
    inner = innermost(app)
    inner = getattr(inner, "application_mapping", {}).get("http", inner)  # Channels has one.
    if framework_of(innermost(inner)) != "django":
        return []
    by_view: dict[object, list[str]] = {}
    for regex, view in _patterns(import_module("django.urls").get_resolver(), ""):
        for path in _templates(regex):
            with suppress(PolicyError):  # A match can't say everything that a regex can.
                by_view.setdefault(view, []).append(Match.parse(path).path)
    return [" | ".join(dict.fromkeys(paths)) for paths in by_view.values() if paths]


def _patterns(resolver: Any, before: str) -> Iterator[tuple[str, object]]:
    for entry in resolver.url_patterns:
        regex = before + entry.pattern.regex.pattern.removeprefix("^")
        if hasattr(entry, "url_patterns"):
            yield from _patterns(entry, regex)
        else:
            yield regex, entry.callback


def _templates(regex: str) -> Iterator[str]:
    """Django turns a regex into templates too, in order to reverse URLs."""
    spanning = set(re.findall(r"\(\?P<(\w+)>\.[*+]", regex))
    with suppress(NotImplementedError, ValueError):
        for template, names in import_module("django.utils.regex_helper").normalize(regex):
            if template or "|" not in regex:  # It gives up on alternatives, with an empty one.
                written = {n: f"{{{n}:path}}" if n in spanning else f"{{{n}}}" for n in names}
                yield "/" + template % written
