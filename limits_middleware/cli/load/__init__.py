"""``limits-middleware load``: oversized payloads, made from a policy and sent to a server."""
