"""A protected app whose one route has one parameter, of any type."""

from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import ConfigDict, create_model

from limits_middleware import protect


def serving(annotation, default=..., policy=None, method="POST", guard=protect, **options):
    """A client for an app whose one parameter is ``v``. What its handler got is in ``got``."""

    def handler(v=default):
        client.got.append(v)

    if default is ...:
        handler.__defaults__ = None
    handler.__annotations__["v"] = annotation
    app = guard(FastAPI(), policy)
    app.router.add_api_route("/", handler, methods=[method], **options)
    client = TestClient(app)
    client.got = []
    return client


def model(kind, default=..., **config):
    """A model whose one field is ``a``."""
    return create_model("Model", a=(kind, default), __config__=ConfigDict(**config))
