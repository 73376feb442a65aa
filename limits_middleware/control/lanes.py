"""The table of lanes. Clients choose some of the names, so past a bound those share a lane."""

from collections import Counter

from limits_middleware.control.lane import Lane

OTHERS = "*"
_MOST_CHOSEN = 1000  # Each is a label of the metrics.
_MOST_SIBLINGS = 64  # More than this under one parent are likely to be ids, and not names.


class Lanes:
    def __init__(self) -> None:
        self.by_name: dict[str, Lane] = {}
        self._parents: dict[str, str] = {}
        """For each name that a client chose, the name that it shares with its siblings."""
        self._siblings = Counter[str]()

    def named(self, name: str) -> Lane:
        """For a name that the app or the policy has."""
        if name not in self.by_name:
            self.by_name[name] = Lane(name)
        return self.by_name[name]

    def chosen(self, parent: str, last: str, family: str = "") -> Lane:
        """For a name that comes from the request. ``last`` is what tells it from its siblings."""
        name = parent + last
        if name not in self.by_name and self._siblings[parent] >= _MOST_SIBLINGS:
            name = parent + "{other}"
        if name in self.by_name:
            return self.by_name[name]
        if len(self._parents) >= _MOST_CHOSEN:
            return self.named(OTHERS)
        self._parents[name] = parent
        self._siblings[parent] += 1
        lane = self.by_name[name] = Lane(name, family)
        lane.is_established = False
        return lane

    def leave(self, lane: Lane) -> None:
        """A chosen name that has had no success is forgotten, so that a scan leaves nothing."""
        lane.visitors -= 1
        if lane.is_established or lane.visitors or self.by_name.get(lane.name) is not lane:
            return
        del self.by_name[lane.name]
        parent = self._parents.pop(lane.name)
        self._siblings[parent] -= 1
        if not self._siblings[parent]:
            del self._siblings[parent]
