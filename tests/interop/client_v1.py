"""Calls remember once for each size, on one session of the Python SDK 1, and prints the results."""

import asyncio
import json
import sys

from mcp import ClientSession
from mcp.client.streamable_http import streamablehttp_client


async def main(url, *sizes):
    async with (
        streamablehttp_client(url) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        for size in sizes:
            result = await session.call_tool("remember", {"fact": "x" * int(size)})
            print(json.dumps([result.isError, result.content[0].text]))


asyncio.run(main(*sys.argv[1:]))
