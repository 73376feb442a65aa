"""The table of lanes. Clients choose some of the names, so past a bound those share a lane."""

from limits_middleware.control.lane import Lane

OTHERS = "*"
_MOST_CHOSEN = 1000  # Each is a label of the metrics.
_MOST_SIBLINGS = 64  # More than this under one parent are likely to be ids, and not names.
_UNUSED_AFTER = 60.0  # seconds; a tool or a model with no request for so long may lose its place


class Lanes:
    def __init__(self) -> None:
        self.by_name: dict[str, Lane] = {}
        self._parents: dict[str, str] = {}
        """For each name that a client chose, the name that it shares with its siblings."""
        self._siblings: dict[str, dict[str, float]] = {}
        """For each parent: the names under it, and when each was last asked for."""
        self._crowded: set[str] = set()
        """The parents under which a name has lost its place. Their later names share a label."""

    def named(self, name: str) -> Lane:
        """For a name that the app or the policy has."""
        if name not in self.by_name:
            self.by_name[name] = Lane(name)
        return self.by_name[name]

    def chosen(self, parent: str, last: str, now: float, family: str = "") -> Lane:
        """For a name that comes from the request. ``last`` is what tells it from its siblings."""
        name = parent + last
        siblings = self._siblings.get(parent, {})
        if name not in self.by_name and len(siblings) >= _MOST_SIBLINGS:
            # An MCP server answers 200 for a tool that it lacks, so made-up names can get in.
            stalest = min(siblings, key=siblings.__getitem__)
            if not family and now - siblings[stalest] > _UNUSED_AFTER:
                self._forget(stalest)
                self._crowded.add(parent)
            else:
                name = parent + "{other}"
        if name not in self.by_name:
            if len(self._parents) >= _MOST_CHOSEN:
                return self.named(OTHERS)
            self._parents[name] = parent
            lane = self.by_name[name] = Lane(name, family)
            lane.is_established = False
            lane.label = parent + "{other}" if parent in self._crowded else name
        if name in self._parents:
            self._siblings.setdefault(self._parents[name], {})[name] = now
        return self.by_name[name]

    def leave(self, lane: Lane) -> None:
        """A chosen name that has had no success is forgotten, so that a scan leaves nothing."""
        lane.visitors -= 1
        if not (lane.is_established or lane.visitors) and self.by_name.get(lane.name) is lane:
            self._forget(lane.name)

    def _forget(self, name: str) -> None:
        del self.by_name[name]
        parent = self._parents.pop(name)
        del self._siblings[parent][name]
        if not self._siblings[parent]:
            del self._siblings[parent]
            self._crowded.discard(parent)
