"""``audit``: what a policy leaves without a bound in an app, and its rules that match nothing."""

from argparse import Namespace
from shutil import get_terminal_size
from textwrap import fill

from limits_middleware.cli.common import OK, REFUSED, print_json
from limits_middleware.cli.sources import read_source
from limits_middleware.fastapi.routes import protection_of
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.schemas import audit
from limits_middleware.policy.schemas.derive import tool_inputs


def run(options: Namespace) -> int:
    own = Policy.from_toml(options.policy)
    source = read_source(options.source, options.prefix)
    if source.is_mcp_server:
        tools = tool_inputs(source.app)
        coverage = audit.coverage_of_tools(own.compiled, tools)
        idle = [*audit.idle_rules_of_tools(own.compiled, tools)]
    else:
        protection = protection_of(source.app)
        in_force = protection.in_force(own) if protection else own
        coverage = audit.coverage_of(in_force.compiled, source.operations)
        idle = [*audit.idle_rules(own.compiled, source.operations)]
    bounded = coverage.fields - sum(map(len, coverage.unbounded.values()))
    if options.json:
        counts = {"fields": coverage.fields, "bounded": bounded}
        print_json({**counts, "unbounded": coverage.unbounded, "matching_nothing": idle})
    else:
        loose = [f"{owner}: {', '.join(paths)}" for owner, paths in coverage.unbounded.items()]
        _print_list("Without a bound of their own ($ is the whole body):", loose)
        _print_list("Matching nothing in the app:", idle)
        share = f" ({bounded / coverage.fields:.0%})" if coverage.fields else ""
        print(f"{bounded:,} of {coverage.fields:,} fields have a bound{share}.", end=" ")
        print(f"Rules that match nothing: {len(idle)}.")
    return REFUSED if idle else OK


def _print_list(title: str, lines: list[str]) -> None:
    width = get_terminal_size().columns
    if lines:
        wrapped = (
            fill(line, width, initial_indent="  ", subsequent_indent="      ") for line in lines
        )
        print(title, *wrapped, "", sep="\n")
