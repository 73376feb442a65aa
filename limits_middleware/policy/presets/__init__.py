"""Ready-made routes for well-known APIs.

Each is a TOML file here, in the vocabulary of any policy, and every amount in it is a named
limit. The settings at its top go to each of its routes, and not to an app's other routes.
"""

from collections.abc import Collection
from pathlib import Path

from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.toml import read_policy
from limits_middleware.rules.errors import PolicyError, unknown

_FILES = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.toml"))}


def routes(name: object, prefix: object, overridden: Collection[str]) -> list[RoutePolicy]:
    """Settings that are ``overridden`` are left out, so that the routes inherit the policy's."""
    if not isinstance(name, str) or name.strip().lower() not in _FILES:
        raise unknown("preset", name, _FILES)
    if not isinstance(prefix, str) or "://" in prefix:
        raise PolicyError(f"prefix: expected a path, such as '/api', not {prefix!r}.")
    listed, shared = read_policy(_FILES[name.strip().lower()])
    start = f" /{prefix.strip().strip('/')}/" if prefix.strip(" /") else " /"
    shared = {key: value for key, value in shared.items() if key not in overridden}
    return [
        RoutePolicy(
            [match.replace(" /", start, 1) for match in route.matches],
            fields=route.fields,
            **{**shared, **route.settings},
        )
        for route in listed
    ]
