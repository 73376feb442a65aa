import asyncio

from prometheus_client import CollectorRegistry

from limits_middleware import LimitsMiddleware, Policy


async def test_a_message_is_charged_until_the_next_receive():
    def in_use():
        return registry.get_sample_value("limits_budget_in_use_bytes")

    async def app(scope, receive, send):
        while (await receive())["type"] == "websocket.receive":
            await go_on.get()

    def open_socket():
        inbox, sent = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "websocket.receive", "text": "[1]"})
        scope = {"type": "websocket", "path": "/", "headers": []}
        return asyncio.create_task(guarded(scope, inbox.get, sent.put)), sent

    registry, go_on = CollectorRegistry(), asyncio.Queue()
    guarded = LimitsMiddleware(app, Policy(budget=1, max_wait=0.05), metrics=registry)
    first, _ = open_socket()
    second, sent = open_socket()
    assert (await sent.get())["code"] == 1013
    await second
    assert in_use() > 0
    go_on.put_nowait(None)
    await asyncio.sleep(0.01)
    assert in_use() == 0
    first.cancel()


async def test_a_reader_that_the_app_leaves_behind_takes_nothing():
    async def app(scope, receive, send):
        readers.append(asyncio.create_task(receive()))
        await scope["leave"].wait()

    async def message():
        return {"type": "websocket.receive", "text": "[1]"}

    registry, readers, sockets = CollectorRegistry(), [], []
    guarded = LimitsMiddleware(app, Policy(budget=1), metrics=registry)
    for _ in range(2):  # the first has the budget, and the second waits for it
        scope = {"type": "websocket", "path": "/", "headers": [], "leave": asyncio.Event()}
        sockets.append((scope["leave"], asyncio.create_task(guarded(scope, message, None))))
        await asyncio.sleep(0.01)
    for leave, socket in reversed(sockets):
        leave.set()
        await socket
    await asyncio.wait(readers)
    assert registry.get_sample_value("limits_budget_in_use_bytes") == 0
