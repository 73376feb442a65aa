"""The default max_memory goes by the container. The files are laid out as the kernel has them."""

import asyncio
import sys

import httpx
import pytest
from prometheus_client import CollectorRegistry

from benchmarks.hungry import at_once, hungry_app
from benchmarks.servers import asgi, running
from limits_middleware import LimitsMiddleware, Policy, machine
from tests.support.harness import Spy, call

MIB = 2**20
VERSION_2 = (
    f"anon {200 * MIB}\nfile {700 * MIB}\nkernel 4096\nshmem {10 * MIB}\nfile_mapped 0\n"
    f"anon_thp 0\ninactive_anon {9 * MIB}\nactive_anon {201 * MIB}\n"
)
VERSION_1 = (
    f"cache {700 * MIB}\nrss {5 * MIB}\nrss_huge 0\nshmem 0\ntotal_cache {700 * MIB}\n"
    f"total_rss {200 * MIB}\ntotal_rss_huge 0\ntotal_shmem {10 * MIB}\n"
)
LIMIT = f"{1000 * MIB}\n"
LAYOUTS = {
    "cgroup 2": ("0::/\n", {"memory.max": LIMIT, "memory.stat": VERSION_2}),
    "cgroup 2, limited by a parent": (
        "0::/pod/app\n",
        {"pod/app/memory.max": "max\n", "pod/memory.max": LIMIT, "pod/memory.stat": VERSION_2},
    ),
    "cgroup 1, mounted at its own folder": (
        "4:memory:/docker/1f2e\n1:cpu,cpuacct:/docker/1f2e\n",
        {"memory/memory.limit_in_bytes": LIMIT, "memory/memory.stat": VERSION_1},
    ),
    "cgroup 1, on a host": (
        "4:memory:/service\n0::/\n",
        {
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
            "memory/service/memory.limit_in_bytes": LIMIT,
            "memory/service/memory.stat": VERSION_1,
        },
    ),
}


@pytest.fixture
def in_container(tmp_path, monkeypatch):
    def lay_out(groups, files):
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (paths | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "ROOT", tmp_path)
    return lay_out


def gauges(policy):
    LimitsMiddleware(Spy(), policy, metrics=(registry := CollectorRegistry()))
    names = ("limits_max_memory_bytes", "limits_memory_in_use_bytes")
    return [registry.get_sample_value(name) / MIB for name in names]


@pytest.mark.parametrize(("groups", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_default_counts_the_whole_container_but_not_its_page_cache(groups, files, in_container):
    in_container(groups, files)
    assert gauges(Policy()) == [900, 210]


def test_without_a_limit_it_is_the_machine_and_a_given_amount_is_for_this_process(in_container):
    in_container("0::/\n", {"memory.max": "max\n", "memory.stat": VERSION_2})
    assert gauges(Policy())[0] == pytest.approx(0.9 * machine.psutil.virtual_memory().total / MIB)
    in_container(*LAYOUTS["cgroup 2"])
    assert gauges(Policy(max_memory="5 GiB")) == [
        5120,
        pytest.approx(machine.own_memory() / MIB, 0.1),
    ]


@pytest.mark.parametrize(("used", "workers", "at_once"), [(100, 1, 12), (100, 4, 3), (950, 1, 1)])
async def test_what_others_in_the_container_use_or_may_promise_leaves_less(
    used, workers, at_once, in_container, monkeypatch
):
    in_container("0::/\n", {"memory.max": LIMIT, "memory.stat": f"anon {used * MIB}\nshmem 0\n"})
    monkeypatch.setattr(machine, "count_workers", lambda: workers)
    app = LimitsMiddleware(spy := Spy(asyncio.Event()))
    calls = asyncio.gather(*(call(app) for _ in range(40)))
    await asyncio.sleep(0.2)
    assert at_once <= len(spy.calls) <= at_once + 1
    spy.gate.set()
    assert {answer.status for answer in await calls} == {200}


@pytest.mark.parametrize("server", ["uvicorn", "gunicorn", "granian", "hypercorn"])
def test_the_default_budget_is_divided_among_a_servers_workers(server, monkeypatch):
    monkeypatch.delenv("WEB_CONCURRENCY", raising=False)
    with running(asgi(server, "tests.support.workers:app", "--workers", "2")) as two:
        assert httpx.get(f"{two.url}/budget").json() == Policy().limits.DEFAULT_BUDGET // 2


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_real_server_stays_near_its_ceiling():
    with hungry_app("ours") as server:
        assert at_once(server, ["/late"] * 16) == [200] * 16
        assert server.memory("VmHWM") < 700 * MIB
