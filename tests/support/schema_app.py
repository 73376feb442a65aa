"""An app and an MCP server whose schemas have bounds."""

from typing import Annotated

from fastapi import FastAPI, Form, Query
from mcp.server import MCPServer
from pydantic import BaseModel, Field

from limits_middleware import (
    Policy,
)

Short = Annotated[str, Field(max_length=3)]
Million = Annotated[str, Field(max_length=1_000_000)]


class Tree(BaseModel):
    name: Short
    children: list["Tree"] = Field(default=[], max_length=2)


class Note(BaseModel):
    text: Million = ""
    title: Short | None = None
    either: Short | list[Short] = ""
    loose: str | list[Short] = ""
    labels: dict[str, Short] = Field(default={}, max_length=1)
    tree: Tree | None = None
    free: dict = {}


app, server = FastAPI(), MCPServer("notes")


@app.post("/notes/{id}")
def note(id: str, note: Note, q: Annotated[list[Short], Query(max_length=1)] = ()):
    return len(note.text)


@app.post("/notes/special")
def special(anything: dict):
    return anything


@app.post("/login")
def login(user: Annotated[str, Form(max_length=3)]):
    return user


@server.tool()
def save(text: Million, tags: Annotated[list[Short], Field(max_length=1)] = ()) -> int:
    return len(text)


DERIVED = Policy.from_openapi(app.openapi())
