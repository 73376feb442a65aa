"""Ids, workspaces and times, as facts, entities and sources all have them."""

import hashlib
from datetime import UTC, datetime

DEFAULT_WORKSPACE = "default"


def make_id(prefix: str, *parts: str | bytes, workspace: str = DEFAULT_WORKSPACE) -> str:
    """The same parts give the same id, within a workspace."""
    digest = hashlib.sha256()
    for part in parts if workspace == DEFAULT_WORKSPACE else (*parts, workspace):
        data = part.encode() if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return prefix + digest.hexdigest()[:24]


def size_of(workspace: str) -> int:
    """A name that a caller chose counts towards the store's size."""
    return 0 if workspace == DEFAULT_WORKSPACE else len(workspace.encode())


def whereabouts(workspace: str, *times: float | None) -> dict[str, str | None]:
    stored_at, expires_at = (
        None
        if time is None
        else f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"
        for time in times
    )
    return {"workspace": workspace, "stored_at": stored_at, "expires_at": expires_at}
