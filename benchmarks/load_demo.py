"""`make load`: run the load tool against the demo of `make demo`, or else against a new one."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from benchmarks.servers import demo, running
from demo_app.service import build_policy
from limits_middleware import Policy
from limits_middleware.cli.main import main

LIMITS = {"DEFAULT_MAX_SPOOL": "512 MiB"}  # for the neighbour to fill
USUAL_URL = "http://127.0.0.1:8000"
FACT = {"fact": "It holds.", "embed": False, "workspace": "load test", "ttl_seconds": 60}


def load_demo(*flags: str) -> int:
    env = {f"LIMITS_{name}": amount for name, amount in LIMITS.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        running(demo(Path(folder, "memory.db")), env) as server,
    ):
        print(f"Watch it at {server.url}", file=sys.stderr)
        pid = str(server.process.pid)
        return _load(server.url, build_policy(LIMITS), "--neighbour", "--pid", pid, *flags)


def _load(url: str, policy: Policy, *flags: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "limits.toml")).write_text(policy.to_toml())
        (fact := Path(folder, "fact.json")).write_text(json.dumps(FACT))
        arguments = [
            url,
            "--policy",
            file,
            "--sample",
            "POST /remember",
            fact,
            "--probe",
            "/health",
        ]
        return main(["load", *map(str, arguments), "--duration", "40", *flags])


def _is_a_demo(url: str) -> bool:
    with suppress(OSError, ValueError), urlopen(f"{url}/limits", timeout=2) as answer:
        return "engine" in json.load(answer)
    return False


if __name__ == "__main__":
    if _is_a_demo(USUAL_URL):
        print(f"Loading the demo that runs at {USUAL_URL}. Watch it there.", file=sys.stderr)
        sys.exit(_load(USUAL_URL, build_policy(), *sys.argv[1:]))
    sys.exit(load_demo(*sys.argv[1:]))
