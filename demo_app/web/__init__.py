"""The transports: HTTP, MCP and JSON-RPC over a WebSocket."""
