"""The memory service at 100,000 facts, a fifth of them about one entity, and at a tenth of that."""

import json
import random
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from statistics import median

import httpx

from benchmarks.report import against, table
from benchmarks.servers import demo, running
from demo_app.service import Memory
from limits_middleware import limits

# Word frequencies fall off as in a natural language.
WORDS = [f"word{rank}" for rank in range(100, 20_100)]
WEIGHTS = list(accumulate(1 / rank for rank in range(100, 20_100)))


def facts(count: int) -> bytes:
    rng, lines = random.Random(0), []
    for number in range(count):
        subject = f"Atlas uses Tool{number % 1000} and" if number % 5 == 0 else "note"
        words = " ".join(rng.choices(WORDS, cum_weights=WEIGHTS, k=10))
        lines.append(json.dumps({"fact": f"{subject} {words} {number}", "metadata": {"n": number}}))
    return "\n".join(lines).encode()


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(41):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def import_rate(db: Path, count: int, env: dict[str, str]) -> float:
    body = facts(count)
    with running(demo(db), env) as server, httpx.Client(base_url=server.url, timeout=600) as http:
        start = time.perf_counter()
        assert http.post("/import", content=body).json()["imported"] == count
        rate = count / (time.perf_counter() - start)
        while http.get("/status").json()["autograph_queued"]:
            time.sleep(0.2)
    return rate


def measure(folder: str, count: int) -> list[float]:
    rate = import_rate(Path(folder, f"import-{count}.db"), count, {})
    # With the default queue, an import's enrichments are mostly dropped. Here we want them all.
    import_rate(
        db := Path(folder, f"graph-{count}.db"), count, {"LIMITS_MAX_AUTOGRAPH_QUEUE": str(count)}
    )
    with Memory(db) as memory:
        assert memory.status()["autograph_dropped"] == 0
        seed = memory.recall(query="Atlas", limit=1)["memories"][0]["id"]
        assert memory.why(decision=seed)["truncated"]
        calls: list[Callable[[], object]] = [
            lambda: memory.why(decision=seed),
            lambda: memory.entity(name="Atlas"),
            lambda: memory.recall(query="what about word150, word900 and word4000?"),
            lambda: memory.recall(query="what does Atlas use?"),
        ]
        return [rate, *map(milliseconds, calls)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (measure(folder, limits.MAX_STORE_FACTS // share) for share in (10, 1))
    results = [
        ("import over HTTP, facts a second", "5,000", large[0] >= 5000),
        ("the walk of `why`, ms", "2× the smaller", large[1] <= 2 * small[1]),
        ("`entity`, ms", "2× the smaller", large[2] <= 2 * small[2]),
        ("`recall` of three words, ms", "50", large[3] < 50),
        ("`recall` of words in a fifth of all facts, ms", "50", large[4] < 50),
    ]
    rows = [
        [name, f"{less:,.{digits}f}", against(f"{more:,.{digits}f}", met), target]
        for (name, target, met), less, more, digits in zip(
            results, small, large, (0, 2, 2, 2, 2), strict=True
        )
    ]
    table("The memory service", ["", "10,000 facts", "100,000 facts", "Target"], rows)
