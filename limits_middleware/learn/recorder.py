"""Which requests to look at, and the thread that does so.

Looking is paid for from two allowances of CPU time, which refill with the clock. One is for
ordinary samples. The other is for those that say most: a route's first, and a body that is a little
larger than any before. One that is much larger needs neither, as there can be only a few of those.
"""

import atexit
import math
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from threading import Condition, Thread
from time import monotonic, thread_time

from limits_middleware.learn.folder import OwnFile
from limits_middleware.learn.learning import ENOUGH
from limits_middleware.learn.measuring import Measuring, Sample
from limits_middleware.learn.tree import RouteSizes

_CPU_SHARE = 0.005  # of the time that passes
_CPU_SAVED_UP = 0.75  # seconds, so that the first requests are all looked at
_COPYING = 50e-6  # seconds that a sample costs the event loop
_OVERDRAFT = 0.05  # seconds, for samples that were taken while there was some left
_FIRST_SAMPLES = 200
_MUCH_LARGER = 1.05
_SAMPLE_BYTES = 1024  # what one takes in the queue, besides its body and query
_PATHS_OF_A_ROUTE = 1000
_SAVE_AFTER = 1.0  # seconds, unless saving is slow


class _Allowance:
    def __init__(self) -> None:
        self.empty_until = -math.inf

    def is_left(self, overdraft: float = 0.0) -> bool:
        return self.empty_until < monotonic() + overdraft / _CPU_SHARE

    def spend(self, seconds: float) -> None:
        when_full = monotonic() - _CPU_SAVED_UP / _CPU_SHARE
        self.empty_until = max(self.empty_until, when_full) + seconds / _CPU_SHARE


class Recorder:
    """The event loop calls ``wants``, ``reserve`` and ``submit``. Only the thread has the sizes.

    ``known`` gives the app's routes, which are written down even if nothing reaches them.
    """

    def __init__(
        self,
        folder: Path,
        memory: int,
        most_paths: int,
        known: Callable[[], Iterable[str]],
        failed: Callable[[], None],
        tell: Callable[[str], None],
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        OwnFile(folder).close()  # a folder that we can't use is an error now, not later
        self._folder = folder.absolute()
        self._known = known
        self._failed = failed
        self._free = memory
        self._most_paths = most_paths
        self._tell = tell
        self._ordinary = _Allowance()
        self._novel = _Allowance()
        self._seen: dict[str, tuple[int, int]] = {}  # the samples and the largest body, by route
        self._queue: deque[Sample] = deque()
        self._changed = Condition()
        self._thread: Thread | None = None
        self._stopping = False

    def wants(self, route: str, size: int) -> bool:
        samples, largest = self._seen.get(route, (0, 0))
        if samples >= _FIRST_SAMPLES and size <= largest:
            return self._ordinary.empty_until < monotonic()  # nearly every request ends here
        return self._payer(route, size).is_left()

    def _payer(self, route: str, size: int) -> _Allowance:
        samples, largest = self._seen.get(route, (0, 0))
        if samples and size > largest * _MUCH_LARGER:
            return _Allowance()
        is_novel = samples < _FIRST_SAMPLES or size > largest
        return self._novel if is_novel and not self._ordinary.is_left() else self._ordinary

    def reserve(self, size: int) -> bool:
        """Take memory for a copy, if there is room. A negative size gives it back."""
        with self._changed:
            has_room = size <= self._free
            if has_room:
                self._free -= size
            return has_room

    def submit(self, sample: Sample) -> None:
        """The memory that was reserved for its chunks goes with it."""
        if not self.reserve(_SAMPLE_BYTES + len(sample.query)):
            self.reserve(-sum(map(len, sample.chunks or ())))
            return
        self._payer(sample.route, sample.size).spend(_COPYING)
        with self._changed:
            self._queue.append(sample)
            self._changed.notify()
        if self._thread is None or not self._thread.is_alive():  # not before a server has forked
            self._stopping = False
            self._thread = Thread(target=self._run, name="limits-recorder", daemon=True)
            self._thread.start()
            atexit.register(self.close)

    def close(self) -> None:
        """Look at what is waiting, and save."""
        atexit.unregister(self.close)
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        file: OwnFile | None = None
        due: float | None = None
        pause = _SAVE_AFTER
        while True:
            with self._changed:
                patience = None if due is None else due - monotonic()
                self._changed.wait_for(lambda: self._queue or self._stopping, patience)
                sample = self._queue.popleft() if self._queue else None
            is_last = sample is None and self._stopping
            try:
                file = file or self._open()
                if sample is not None and self._look_at(sample, file.routes):
                    due = due or monotonic() + pause
                if due is not None and (is_last or monotonic() >= due):
                    due = None
                    start = thread_time()
                    file.write(file.routes)
                    pause = max(_SAVE_AFTER, (thread_time() - start) / _CPU_SHARE)
            except Exception:
                self._failed()
            if sample is not None:
                self.reserve(
                    -_SAMPLE_BYTES - len(sample.query) - sum(map(len, sample.chunks or ()))
                )
                del sample
            if is_last:
                return file.close() if file else None

    def _open(self) -> OwnFile:
        file = OwnFile(self._folder)
        for name in self._known():
            file.routes.setdefault(name, RouteSizes())
        self._paths = {name: route.count_paths() for name, route in file.routes.items()}
        self._all_paths = sum(self._paths.values())
        return file

    def _look_at(self, sample: Sample, routes: dict[str, RouteSizes]) -> bool:
        payer = self._payer(sample.route, sample.size)
        start = thread_time()
        name = sample.route
        room = self._most_paths - self._all_paths
        if not payer.is_left(_OVERDRAFT):
            return False
        if name not in routes and room <= 0 and (room := self._make_room(routes)) <= 0:
            return False
        route = routes.setdefault(name, RouteSizes())
        paths = self._paths.get(name, 0)
        samples, largest = self._seen.get(name, (0, 0))
        self._seen[name] = samples + 1, max(largest, sample.size)
        room = min(room, _PATHS_OF_A_ROUTE - paths)
        measuring = Measuring(route, room)
        try:
            measuring.take(sample, self._body_of(sample))
        finally:
            if measuring.room <= 0 and (samples + 1) % _FIRST_SAMPLES == 0:
                for tree in route.groups.values():  # so that names seen once don't fill it for good
                    tree.settle()
            if measuring.room != room or room <= 0 or not paths:
                self._paths[name] = route.count_paths()
                self._all_paths += self._paths[name] - paths
            payer.spend(thread_time() - start)
        return True

    def _make_room(self, routes: dict[str, RouteSizes]) -> int:
        """Forget the routes that are too seldom seen to learn from, and return the room left."""
        known = set(self._known())
        for name in [n for n, r in routes.items() if r.whole.samples < ENOUGH and n not in known]:
            del routes[name]
            self._seen.pop(name, None)
            self._all_paths -= self._paths.pop(name, 0)
        if self._all_paths >= self._most_paths:
            self._tell("recording has met MAX_RECORDED_PATHS, so it leaves new routes out")
        return self._most_paths - self._all_paths

    def _body_of(self, sample: Sample) -> bytes | None:
        """None if there is no room to join its chunks."""
        if sample.chunks is None or sum(map(len, sample.chunks)) > self._free:
            return None
        return b"".join(sample.chunks)
