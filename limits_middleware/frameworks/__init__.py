"""All that knows FastAPI, Starlette's routes, Litestar or Django.

layers.py finds the app inside its middleware, routes.py lists what it serves, and mismatches.py
compares that with a policy. The middleware uses those three for any app. protect.py builds on the
middleware, for FastAPI.
"""
