"""A small memory store for agents, and the worked example of limits_middleware."""
