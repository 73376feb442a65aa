"""The default max_memory goes by the container. The files are laid out as the kernel has them."""

import httpx
import pytest
from prometheus_client import CollectorRegistry

from benchmarks.servers import asgi, running
from benchmarks.simulator.memory import using
from limits_middleware import LimitsMiddleware, Policy, machine
from tests.support.harness import Spy
from tests.support.worlds import Service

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
    "cgroup 2, with only a soft limit": (
        "0::/\n",
        {"memory.max": "max\n", "memory.high": LIMIT, "memory.stat": VERSION_2},
    ),
    "cgroup 1, limited by an unseen parent": (
        "4:memory:/ecs/task/1f2e\n",
        {
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
            "memory/memory.stat": f"{VERSION_1}hierarchical_memory_limit {LIMIT}",
        },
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


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_limit_with_no_statistics_counts_the_servers_own_memory(name, in_container):
    in_container("0::/\n", {name: LIMIT})
    assert gauges(Policy()) == [900, pytest.approx(machine.own_memory() / MIB, 0.1)]


def test_the_default_budget_fits_under_a_ceiling_that_is_given():
    def budget(**settings):
        return next(
            row["value"] for row in Policy(**settings).inventory() if row["rule"] == "budget"
        )

    assert budget(max_memory="64 MiB") == 32 * MIB
    assert budget(max_memory="64 MiB", budget="1 GiB") == 1024 * MIB


def test_without_a_limit_it_is_the_machine_and_a_given_amount_is_for_this_process(in_container):
    in_container("0::/\n", {"memory.max": "max\n", "memory.stat": VERSION_2})
    assert gauges(Policy())[0] == pytest.approx(0.9 * machine.psutil.virtual_memory().total / MIB)
    in_container(*LAYOUTS["cgroup 2"])
    assert gauges(Policy(max_memory="5 GiB")) == [
        5120,
        pytest.approx(machine.own_memory() / MIB, 0.1),
    ]


@pytest.mark.parametrize(("others", "workers", "most"), [(0, 1, 8), (400, 1, 4), (0, 4, 5)])
def test_what_others_in_the_container_use_or_may_promise_leaves_less(
    others, workers, most, in_container, monkeypatch
):
    in_container(*LAYOUTS["cgroup 2"])
    service = Service()
    del service.settings["max_memory"]
    monkeypatch.setattr(machine, "count_workers", lambda: workers)
    monkeypatch.setattr(machine.Container, "in_use", lambda _: service.memory + others * MIB)
    service.route("/work", using(service, 100 * MIB, 0.3, 1))
    for moment in (0, 2, 4, 6):
        service.burst("/work", 1, moment)
    service.burst("/work", 12, 10)
    assert service.run().statuses == {200}
    assert service.peak == (50 + 100 * most) * MIB


@pytest.mark.parametrize(
    "server", ["uvicorn", "gunicorn", "gunicorn --preload", "granian", "hypercorn"]
)
def test_the_default_budget_is_divided_among_a_servers_workers(server, monkeypatch):
    monkeypatch.delenv("WEB_CONCURRENCY", raising=False)
    name, *flags = server.split()
    with running(asgi(name, "tests.support.workers:app", "--workers", "2", *flags)) as two:
        assert httpx.get(f"{two.url}/budget").json() == Policy().limits.DEFAULT_BUDGET // 2
