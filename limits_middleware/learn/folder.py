"""The folder of recorded sizes: one JSON file for each process that records at the same time.

A process locks the first free number, and goes on from what that file has. So workers share
nothing while they run, and restarts add no files.
"""

import json
import os
from pathlib import Path

from limits_middleware.learn.tree import RouteSizes
from limits_middleware.observe.log import logger

_VERSION = 1
_MOST_FILES = 256

Routes = dict[str, RouteSizes]


class Unreadable(Exception):
    """A file is not one that this version wrote."""


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("sizes-*.json"))


def read(path: Path) -> Routes:
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != _VERSION:
            raise Unreadable(f"{path} has version {saved['version']!r}, and we read {_VERSION}.")
        return {name: RouteSizes.from_json(route) for name, route in saved["routes"].items()}
    except OSError as error:
        raise Unreadable(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise Unreadable(f"{path} is damaged, or is not a file of sizes.") from None


class OwnFile:
    """It is this process's until it is closed. Raises OSError if there is none to be had."""

    def __init__(self, folder: Path) -> None:
        import fcntl  # not on Windows, where the rest of the library works

        for number in range(1, _MOST_FILES + 1):
            self._path = folder / f"sizes-{number}.json"
            self._lock = self._path.with_suffix(".lock").open("ab")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.routes = read(self._path) if self._path.exists() else {}
                return
            except BlockingIOError:
                self._lock.close()
            except Unreadable as error:
                logger.warning("%s It is left as it is.", error)
                self._lock.close()
        raise OSError(f"all {_MOST_FILES} files in {folder} are in use")

    def write(self, routes: Routes) -> None:
        """In one step, so that a reader, or a crash, never meets half a file."""
        saved = {name: route.to_json() for name, route in routes.items()}
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps({"version": _VERSION, "routes": saved}, separators=(",", ":")))
        os.replace(draft, self._path)

    def close(self) -> None:
        self._lock.close()
