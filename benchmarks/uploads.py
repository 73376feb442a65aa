"""The server's CPU time for large uploads on uvicorn, with and without the guard."""

import resource
from contextlib import ExitStack

import psutil

from benchmarks.report import MIB, table
from benchmarks.traffic import compiling, guarded, measure
from limits_middleware.load.payloads import Repeat, string
from limits_middleware.load.scenario import Scenario

ROUNDS = 5
NOISE = bytes(byte * 167 % 256 for byte in range(256)) * 4


def a_file(size: int) -> Scenario:
    head = (
        b'--BOUNDARY0123456789\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    )
    body = (head, Repeat(NOISE, size // len(NOISE)), b"\r\n--BOUNDARY0123456789--\r\n")
    return Scenario(
        "",
        "POST",
        "/upload",
        body,
        content_type=b"multipart/form-data; boundary=BOUNDARY0123456789",
    )


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8000), hard))
    of_json = compiling((b'{"media":', string(3 * MIB // 2), b"}"), 1)
    rows = []
    for name, scenario, clients, times in (
        ("one file of 100 MiB", a_file(100 * MIB), 1, 2),
        ("1,000 JSON bodies of 1.5 MiB, 10 at a time", of_json, 10, 100),
    ):
        with ExitStack() as stack:
            servers = [stack.enter_context(guarded(guard)) for guard in ("none", "ours")]
            seconds: list[list[float]] = [[], []]
            for _ in range(ROUNDS):
                for server, taken in zip(servers, seconds, strict=True):
                    process = psutil.Process(server.process.pid)
                    before = sum(process.cpu_times()[:2])
                    for _ in range(times):
                        outcomes = measure(server, scenario, clients, probed=False).outcomes
                        assert {outcome.status for outcome in outcomes} == {200}
                    taken.append(
                        (sum(process.cpu_times()[:2]) - before) / (times if clients == 1 else 1)
                    )
        bare, ours = map(min, seconds)
        rows.append([name, f"{bare:.2f}", f"{ours:.2f}", f"{ours / bare:.2f}×"])
    table("CPU for uploads", ["Load", "Bare app, s", "Guarded, s", "Ratio"], rows)
