"""Fixtures that run a scenario on asyncio and on trio."""

import logging

import anyio
import pytest


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    def run(scenario):
        async def bounded():
            with anyio.fail_after(30):
                await scenario()

        anyio.run(bounded, backend=request.param)

    return run


@pytest.fixture
def play(run):
    """Runs a scenario with a task group, and then cancels what is left in it."""

    def play(scenario):
        async def with_tasks():
            async with anyio.create_task_group() as tasks:
                await scenario(tasks)
                tasks.cancel_scope.cancel()

        run(with_tasks)

    return play


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on each test's name, and gzip writes the time into its bytes."""
    return argname if isinstance(val, bytes) and not val.isascii() else None


@pytest.fixture(autouse=True)
def usual_log_levels():
    """Commands and MCP servers turn logging up for the process, which later tests would see."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("limits_middleware").setLevel(logging.NOTSET)
