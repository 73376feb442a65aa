"""`make load`: start the demo, and run the load tool against it."""

import sys
import tempfile
from pathlib import Path

from benchmarks.servers import demo, running
from demo_app.service import build_policy
from limits_middleware.cli.main import main

LIMITS = {"DEFAULT_MAX_SPOOL": "512 MiB"}  # for the neighbour to fill


def load_demo(*flags: str) -> int:
    env = {f"LIMITS_{name}": amount for name, amount in LIMITS.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        running(demo(Path(folder, "memory.db")), env) as server,
    ):
        (policy := Path(folder, "limits.toml")).write_text(build_policy(LIMITS).to_toml())
        (fact := Path(folder, "fact.json")).write_text('{"fact": "It holds.", "embed": false}')
        arguments = [server.url, "--policy", policy, "--sample", "POST /remember", fact]
        arguments += ["--neighbour", "--probe", "/health", "--pid", server.process.pid]
        return main(["load", *map(str, arguments), "--duration", "40", *flags])


if __name__ == "__main__":
    sys.exit(load_demo(*sys.argv[1:]))
