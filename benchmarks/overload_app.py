"""The services of the overload benchmarks. GUARD says what stands in front of them.

    none     nothing
    ours     ``protect(app)``, with no setting
    lookup   the same, with the sync ``current_user`` as the client

The routes under /sync are FastAPI's SQL tutorial, and those under /async are its async twin. Each
has one SQLAlchemy pool of the default size, 15. The query is one that sleeps in the database.
"""

import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import AsyncAdaptedQueuePool, QueuePool, create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from benchmarks import upstreams
from limits_middleware import Policy, protect

QUERY_SECONDS = {"users": 0.05, "items": 0.1, "orders": 0.15, "search": 0.3}
"""Asked for equally often, these let a pool serve about 100 requests a second."""
QUERY = text("SELECT sleep(:seconds)")

engine = create_engine("sqlite://", poolclass=QueuePool, connect_args={"check_same_thread": False})
async_engine = create_async_engine("sqlite+aiosqlite://", poolclass=AsyncAdaptedQueuePool)


@event.listens_for(engine, "connect")
@event.listens_for(async_engine.sync_engine, "connect")
def add_sleep(connection: Any, _: object) -> None:
    connection.create_function("sleep", 1, time.sleep)


def get_session() -> Iterator[Session]:
    with Session(engine) as session:
        yield session


async def get_async_session() -> AsyncIterator[AsyncSession]:
    async with AsyncSession(async_engine) as session:
        yield session


def current_user(session: Annotated[Session, Depends(get_session)]) -> str:
    return str(session.scalar(text("SELECT 'ada'")))


app = FastAPI()
if os.environ.get("GUARD") == "ours":
    protect(app)
elif os.environ.get("GUARD") == "lookup":
    protect(app, Policy(client=Depends(current_user)))


def add_routes(name: str, seconds: float) -> None:
    @app.post(f"/sync/{name}", dependencies=[Depends(current_user)])
    def read(session: Annotated[Session, Depends(get_session)]) -> None:
        session.execute(QUERY, {"seconds": seconds})

    @app.post(f"/async/{name}")
    async def read_async(session: Annotated[AsyncSession, Depends(get_async_session)]) -> None:
        await session.execute(QUERY, {"seconds": seconds})


for name, seconds in QUERY_SECONDS.items():
    add_routes(name, seconds)


@app.post("/cpu")
async def compute(seconds: float = 0.01) -> None:
    upstreams.compute(seconds)


@app.post("/cpu-in-a-thread")
def compute_in_a_thread() -> None:
    upstreams.compute(0.01)


@app.post("/cpu-handed-off")
async def hand_off_to_a_thread() -> None:
    await run_in_threadpool(upstreams.compute, 0.01)


@app.get("/health")
async def health() -> str:
    return "ok"


@app.get("/readyz")
def sync_health() -> str:
    return "ok"


app.include_router(upstreams.router)
