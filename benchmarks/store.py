"""The memory service at 100,000 facts, a fifth of them about one entity, and at a tenth of that."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import median

import httpx

from benchmarks.report import mib, table
from benchmarks.servers import demo, running
from demo_app.service import Memory
from limits_middleware import limits

# Word frequencies fall off as in a natural language.
WORDS = [f"word{rank}" for rank in range(100, 20_100)]
WEIGHTS = list(accumulate(1 / rank for rank in range(100, 20_100)))


def facts(count: int) -> bytes:
    rng = random.Random(0)
    lines = []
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


def import_rate(db: Path, count: int, queue: int) -> float:
    body = facts(count)
    env = {"LIMITS_MAX_AUTOGRAPH_QUEUE": str(queue)}
    with running(demo(db), env) as server, httpx.Client(base_url=server.url, timeout=600) as http:
        start = time.perf_counter()
        assert http.post("/import", content=body).json()["imported"] == count
        rate = count / (time.perf_counter() - start)
        while http.get("/status").json()["autograph_queued"]:
            time.sleep(0.5)
    return rate


def growth(folder: str, name: str, arguments: dict[str, object]) -> int:
    """24 such calls at once, under a budget of 256 MiB."""
    command = demo(Path(folder, "files.db"), "--ingest-root", folder)
    env = {"LIMITS_DEFAULT_BUDGET": "256 MiB", "LIMITS_DEFAULT_MAX_WAIT": "120"}
    with running(command, env) as server, ThreadPoolExecutor(24) as pool:
        before = server.memory("VmRSS")
        body = {"query": "q", "token_budget": 999, **arguments}
        calls = [
            pool.submit(httpx.post, f"{server.url}/{name}", json=body, timeout=180)
            for _ in range(24)
        ]
        assert all(call.result().is_success for call in calls)
        return server.memory("VmHWM") - before


def files_and_transcripts(folder: str) -> Iterator[list[str]]:
    for kind, start in (("ASCII", ""), ("text with an emoji", "🙂")):
        for number in range(64):
            Path(folder, str(number)).write_text(f"{start}{number} " + "word " * 209_700)
        Path(folder, "log").write_text(f"User: {start}{'word ' * 100}\n" * 16_000)
        paths = [{"path": str(number)} for number in range(64)]
        yield [
            f"64 files of 1 MiB, {kind}",
            mib(growth(folder, "compile_context", {"fragments": paths})),
        ]
        yield [
            f"A transcript of 8 MiB, {kind}",
            mib(growth(folder, "compile_transcript", {"path": "log"})),
        ]


def measure(folder: str, count: int) -> list[float]:
    rate = import_rate(Path(folder, f"import-{count}.db"), count, int(limits.MAX_AUTOGRAPH_QUEUE))
    # With room in the queue for all, the graph is made in the facts' order at either size.
    db = Path(folder, f"graph-{count}.db")
    import_rate(db, count, count)
    with Memory(db) as memory:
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
        growths = [*files_and_transcripts(folder)]
    names = {
        "import over HTTP, facts a second": 0,
        "the walk of `why`, ms": 2,
        "`entity`, ms": 2,
        "`recall` of three words, ms": 2,
        "`recall` of words in a fifth of all facts, ms": 2,
    }
    rows = [
        [name, *(f"{figure:,.{digits}f}" for figure in figures)]
        for (name, digits), *figures in zip(names.items(), small, large, strict=True)
    ]
    table("The memory service", ["", "10,000 facts", "100,000 facts"], rows)
    table("Calls that name files", ["24 calls at once", "RSS growth, MiB"], growths)
