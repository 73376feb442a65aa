"""What goes wrong, other than a limit: that is the middleware's LimitExceeded."""

from http import HTTPStatus
from typing import Any


class Problem(Exception):
    """A failed call. ``detail`` names the cause, and never repeats a caller's value."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail

    def to_problem(self) -> dict[str, Any]:
        title = "Unprocessable Content" if self.status == 422 else HTTPStatus(self.status).phrase
        return {"type": "about:blank", "title": title, "status": self.status, "detail": self.detail}


class StartupError(Exception):
    """The service can't start, and has changed nothing."""
