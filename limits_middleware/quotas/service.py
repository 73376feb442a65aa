"""Which service this process is, and so which file of counts is its own.

A service is the app that its server was told to run, in the place where that is installed. Its
routes, its port and its server can all change without changing its name.
"""

import os
import re
import stat
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from traceback import walk_stack

from platformdirs import user_state_path

_SERVERS = {"uvicorn", "gunicorn", "granian", "hypercorn", "anycorn", "daphne"}
_RELEASE = re.compile(r"(?<=[/\\]releases[/\\])[^/\\]+")  # Deploy tools put each in a new folder.
_named = Counter[str]()


def is_under_a_server() -> bool:
    """A test client calls the app too, but no server's code is then among the callers."""
    packages = (
        str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(None)
    )
    return not _SERVERS.isdisjoint(packages)


def file_for(guard: str) -> Path:
    """``guard`` tells one of the service's middlewares from another, as far as it can."""
    short, whole = _service()
    _named[guard] += 1
    name = repr((_RELEASE.sub("*", whole), guard, _named[guard]))
    digest = blake2b(name.encode(), digest_size=8).hexdigest()
    return _folder() / f"{short}-{digest}.sqlite"


def _service() -> tuple[str, str]:
    """A short name for people, and the whole name. To change these is to lose counts."""
    # Several services may share one file of settings, so that doesn't name any of them.
    words = [word for before, word in pairwise(["", *sys.argv]) if not _is_config(before, word)]
    script = next((word for word in words if word.endswith(".py")), sys.argv[0])
    file = Path(script)
    name = file.stem
    attribute = "app"
    for word in words[1:]:
        module, colon, rest = word.partition(":")
        if colon and (found := getattr(sys.modules.get(module), "__file__", None)):
            file = Path(found)
            name = module
            attribute = rest
    file = file.absolute()
    # Several services may run one installed program, each from a folder of its own.
    place = Path.cwd() / name if file.is_relative_to(sys.prefix) else file
    return re.sub(r"\W", "-", file.stem), f"{place}:{attribute}"


def _is_config(before: str, word: str) -> bool:
    return before in ("-c", "--config") or word.startswith("--config=")


def _folder() -> Path:
    """Where the home is read-only, workers can still share a temporary folder."""
    folder = user_state_path("limits-middleware", appauthor=False)
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK) or sys.platform == "win32":
        return folder
    with suppress(OSError):
        temporary = Path(tempfile.gettempdir(), f"limits-middleware-{os.getuid()}")
        temporary.mkdir(mode=0o700, exist_ok=True)
        found = temporary.lstat()
        if found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:
            return temporary
    return folder
