"""`make load`: show three protections at work, on the demo of `make demo` or else on a new one.

Nothing that it sends is stored: each request is refused, only reads, or fits its token budget.
"""

import asyncio
import json
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from benchmarks.servers import demo, running
from demo_app.service import build_policy
from limits_middleware.cli.main import main
from limits_middleware.load.client import Outcome, Target, send
from limits_middleware.load.scenario import Scenario
from limits_middleware.load.traffic import on_schedule
from limits_middleware.load.watch import Sampler

USUAL_URL = "http://127.0.0.1:8000"
MIB = 2**20
_OVERSIZED_SECONDS = 14
_FLOOD_SECONDS = 16
_PATIENCE = 2  # seconds
_AT_ONCE = 20  # large requests


def _compiling(path: str, **given: object) -> Scenario:
    body = {"query": "a load test", "token_budget": 10_000_000, **given}
    return Scenario("", "POST", path, json.dumps(body).encode(), kind="sample")


def _state(url: str) -> dict[str, Any]:
    with urlopen(f"{url}/limits", timeout=30) as answer:
        return dict(json.load(answer)["budget"])


def oversized_bodies(url: str, folder: Path, *flags: str) -> bool:
    policy = folder / "limits.toml"
    policy.write_text(build_policy().to_toml())
    sample = folder / "query.json"
    sample.write_text(json.dumps({"query": "a load test"}))
    arguments = [url, "--policy", policy, "--sample", "POST /recall", sample, "--probe", "/health"]
    arguments += ["--only", "POST /re", "--duration", _OVERSIZED_SECONDS, *flags]
    return main(["load", *map(str, arguments)]) == 0


async def flood(url: str, target: Target) -> bool:
    """The flood comes from an address of its own, so it is another client than the polite one."""
    turns = (json.dumps({"role": "user", "content": f"{number}"}) for number in range(4000))
    request = _compiling("/compile_transcript", transcript="\n".join(turns))
    alone = [await send(target, request, chunked=False, timeout=30) for _ in range(5)]
    rate = 2 / min(outcome.seconds for outcome in alone)
    with Sampler(lambda: _state(url)["waiting"], pause=0.5) as waiting:
        (theirs, _), (polite, _) = await asyncio.gather(
            on_schedule(
                replace(target, source="127.0.0.9"), request, rate, _PATIENCE, _FLOOD_SECONDS
            ),
            on_schedule(target, request, 1, _PATIENCE, _FLOOD_SECONDS),
        )
    late = polite[len(polite) // 2 :]
    print(
        f"The flood got {_served(theirs)} answers in time, with up to {max(waiting.samples):.0f}"
        f" requests waiting. The polite client got {_served(polite)}."
    )
    return max(waiting.samples) > 0 and sum(one.is_success for one in late) > len(late) / 2


async def large_requests(url: str, target: Target) -> bool:
    fragments = [{"content": f"{number} ".ljust(MIB // 2, "x")} for number in range(64)]
    request = _compiling("/compile_context", fragments=fragments)
    with Sampler(lambda: _state(url)["memory"], pause=0.2) as memory:
        sends = (send(target, request, chunked=False, timeout=60) for _ in range(_AT_ONCE))
        outcomes = await asyncio.gather(*sends)
    ceiling = _state(url)["max_memory"]
    print(
        f"{_served(outcomes)} were served. Memory peaked at {max(memory.samples) / MIB:,.0f} MiB,"
        f" of a ceiling of {ceiling / MIB:,.0f}."
    )
    return bool(max(memory.samples) <= ceiling) and any(one.is_success for one in outcomes)


def _served(outcomes: list[Outcome]) -> str:
    return f"{sum(outcome.is_success for outcome in outcomes)} of {len(outcomes)}"


def load_demo(url: str, *flags: str) -> int:
    """``flags`` are for the load tool, which does the first part."""
    target = Target("127.0.0.1", urlsplit(url).port or 80)
    print("1. Oversized bodies, which should be refused.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        held = [oversized_bodies(url, Path(folder), *flags)]
    print("\n2. A flood, which should queue while a polite client is answered.", flush=True)
    held.append(asyncio.run(flood(url, target)))
    print(f"\n3. {_AT_ONCE} requests of 32 MiB at once, which should take turns.", flush=True)
    held.append(asyncio.run(large_requests(url, target)))
    failed = [str(number) for number, has_held in enumerate(held, 1) if not has_held]
    print(f"\nFAILED: part {' and '.join(failed)}." if failed else "\nAll three held.")
    return int(bool(failed))


def _is_a_demo(url: str) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return "max_memory" in _state(url)
    return False


if __name__ == "__main__":
    if _is_a_demo(USUAL_URL):
        print(f"Loading the demo that runs at {USUAL_URL}. Watch it there.\n")
        sys.exit(load_demo(USUAL_URL, *sys.argv[1:]))
    with tempfile.TemporaryDirectory() as own, running(demo(Path(own, "memory.db"))) as server:
        print(f"Watch it at {server.url}\n")
        sys.exit(load_demo(server.url, *sys.argv[1:]))
