"""What an Inspection asks its caller to do. It keeps no bulk itself, and never waits."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

STEP_BYTES = 64 * 1024
"""The most that is scanned between two steps."""
EVENTS_PER_STEP = 128
"""The most values that Python looks at between two steps."""


@dataclass(slots=True)
class Forward:
    """These bytes have passed, and are the next part of the body for the app."""

    data: bytes


@dataclass(slots=True)
class Park:
    """These bytes can't be judged yet. Keep them, behind any that are parked already."""

    data: bytes


@dataclass(slots=True)
class Reserve:
    """From here on, the inspection itself needs ``size`` bytes of memory, in all."""

    size: int


class Signal(Enum):
    REPLAY = auto()
    """Pass the next of the parked bytes to ``Inspection.replay``."""
    DISCARD = auto()
    """The parked bytes are no longer needed."""
    PAUSE = auto()
    """There is nothing to do, but this is a good moment to let other work run."""


REPLAY = Signal.REPLAY
DISCARD = Signal.DISCARD
PAUSE = Signal.PAUSE

Step: TypeAlias = Forward | Park | Reserve | Signal
