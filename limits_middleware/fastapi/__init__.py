"""``protect(app)``, and all else that knows FastAPI or pydantic.

Only the app's own code makes what a handler gets. So its router picks the route, and the guard
stands on that route (protection.py, routes.py). Its validators run once, and we only look at their
input and their result (validation.py). Its dependencies run once, even if we ask one of them who
the client is (lookup.py, identifying.py).

parameters.py and types.py read what a route takes, and route_rules.py makes rules of that.
protect.py is the one module that can be imported without FastAPI.
"""
