"""`make load`: start the demo, and run the load tool against it."""

import sys
import tempfile
from pathlib import Path

from benchmarks.servers import demo, running
from demo_app.service import build_policy
from limits_middleware.cli.main import main
from limits_middleware.policy.writing import to_toml


def load_demo(*flags: str) -> int:
    with (
        tempfile.TemporaryDirectory() as folder,
        running(demo(Path(folder, "memory.db"))) as server,
    ):
        policy = Path(folder, "limits.toml")
        policy.write_text(to_toml(build_policy().routes))
        watched = ["--probe", "/health", "--pid", str(server.process.pid)]
        return main(
            ["load", server.url, "--policy", str(policy), *watched, "--duration", "40", *flags]
        )


if __name__ == "__main__":
    sys.exit(load_demo(*sys.argv[1:]))
