"""The ways of saying no.

A Refusal says what was wrong, and a dialect puts that in the words of one kind of client. Each
is one module here, which describes itself in ``DIALECT``. A route speaks the one that its
``errors`` setting names, or else that of its format.
"""

from importlib import import_module

from limits_middleware.dialects.dialect import Dialect

DIALECTS: dict[str, Dialect] = {
    name: import_module(f"{__name__}.{name}").DIALECT
    for name in (
        "problem",
        "jsonrpc",
        "openai",
        "anthropic",
    )
}
