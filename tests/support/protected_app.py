"""An app with rules beside its models."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, FastAPI, Form, Query, UploadFile
from pydantic import BaseModel, Field

from limits_middleware import LimitExceeded, Refusal, Rule, limits, protect

Four = Annotated[str, Rule(max_bytes=4)]


class Text(BaseModel):
    kind: Literal["text"]
    text: Four


class Link(BaseModel):
    kind: Literal["link"]
    url: str


class Note(BaseModel):
    title: Four | None = None
    parts: Annotated[list[Text | Link], Rule(max_items=2)] = []
    counts: dict[str, list[int]] = {}
    copies: Annotated[int, Rule(clamp_max=limits.MAX_RECALL_LIMIT), Field(ge=1)] = 1
    free: str = ""


def add_routes(app):
    router = APIRouter()

    @router.post("/hidden/{rest:path}", include_in_schema=False)
    @router.post("/notes")
    def save(note: Note):
        return note.copies

    @router.post("/upload")
    def upload(name: Annotated[Four, Form()], file: Annotated[UploadFile, Rule(max_bytes=5)]):
        return name

    @router.get("/search")
    def search(q: Annotated[Four, Query()] = "", limit: Annotated[int, Rule(clamp_max=9)] = 1):
        return limit

    @router.post("/vector")
    def vector(numbers: Annotated[list[int], Body(max_length=200_000)]):
        return len(numbers)

    @router.post("/links")
    def links(links: list[Link]):
        return len(links)

    @router.get("/pages")
    def pages():
        raise LimitExceeded(Refusal.over(limits.MAX_FRAGMENTS))

    app.include_router(router)
    return app


PROTECTED = add_routes(protect(FastAPI()))
