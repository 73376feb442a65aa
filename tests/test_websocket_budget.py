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
