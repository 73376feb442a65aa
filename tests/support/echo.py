"""An app that is quick to start."""

from starlette.requests import Request


async def echo(scope, receive, send):
    """Answers with what it was sent, if that is JSON."""
    if scope["type"] == "http":
        body = await Request(scope, receive).body()
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body if body[:1] == b"{" else b"{}"})
