"""Run by `make interop`, which installs the clients. Both write a call's id last."""

import json
import subprocess

import pytest

from benchmarks.servers import demo, running

CLIENTS = {
    "python sdk 1": ["build/interop/venv/bin/python", "tests/interop/client_v1.py"],
    "typescript sdk": ["node", "build/interop/client.mjs"],
}
SIZES = {
    2**20 + 1: "MAX_FACT_BYTES",
    30_000_000: "MAX_FACT_BYTES",
    90_000_000: "MAX_COMPILE_BODY",
    9: "f_",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_an_oversized_call_fails_with_our_message_and_the_next_one_works(client, tmp_path):
    with running(demo(tmp_path / "memory.db")) as server:
        command = [*CLIENTS[client], f"{server.url}/mcp", *map(str, SIZES)]
        printed = subprocess.check_output(command, timeout=30)
    for line, (size, expected) in zip(printed.splitlines(), SIZES.items(), strict=True):
        is_error, text = json.loads(line)
        assert (is_error, expected in text) == (size > 9, True), text
