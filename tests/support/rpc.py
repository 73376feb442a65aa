"""RPC policies, calls and replies."""

from limits_middleware import Rule
from tests.support.harness import route

RULES = {
    "fact": Rule(max_bytes=4),
    "tags": Rule(max_items=2),
    "tags[*]": Rule(max_total_bytes=6),
    "meta": Rule(max_json_bytes=600),
    "meta.n": Rule(clamp_max=5),
    "limit": Rule(clamp_max=5),
}
MCP = route(tools={"remember": RULES})
RPC = route(methods={"remember": RULES})


def tool_call(arguments, name="remember", **envelope):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": params} | envelope


def problem(reply):
    return (
        reply["result"]["_meta"]["limits/refusal"] if "result" in reply else reply["error"]["data"]
    )
