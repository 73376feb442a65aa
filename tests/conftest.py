"""Fixtures that run a scenario on asyncio and on trio."""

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
