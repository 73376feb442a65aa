"""``mcp``: JSON-RPC in which a ``tools/call`` is checked under the rules of its tool."""

from dataclasses import replace
from functools import partial

from limits_middleware.scan.formats import jsonrpc

FORMAT = replace(
    jsonrpc.FORMAT,
    reader=partial(jsonrpc.Rpc, mcp=True),
    rule_group="tools",
    json_in_strings=True,
    glance=partial(jsonrpc.glance_at_call, True),
)
