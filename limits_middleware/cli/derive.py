"""``derive``: a policy as TOML, from what an app already says of its inputs."""

import sys
from argparse import Namespace

from limits_middleware.cli.common import OK
from limits_middleware.cli.sources import read_source
from limits_middleware.policy.schemas import derive
from limits_middleware.policy.writing import quoted, to_toml


def run(options: Namespace) -> int:
    source = read_source(options.source, options.prefix)
    if source.is_mcp_server:
        derived = derive.from_mcp_tools(
            source.app, f"POST /{options.prefix or ''}/mcp".replace("//", "/")
        )
    else:
        derived = derive.from_operations(source.operations, name_formats=True)
    if derived.unbounded:
        print("# These have no bound of their own, so only max_body and the other settings apply:")
        for owner, paths in derived.unbounded.items():
            print(f"#   {quoted(owner)[1:-1]}: {', '.join(quoted(path)[1:-1] for path in paths)}")
        print()
    print(to_toml(derived.routes), end="")
    count = sum(map(len, derived.unbounded.values()))
    if count:
        print(
            f"Fields without a bound: {count}. The comment at the top lists them.", file=sys.stderr
        )
    return OK
