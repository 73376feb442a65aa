"""The tuned numbers of overload control and memory control. Times are in seconds."""

from limits_middleware.limits.limit import KIB, MIB

# Overload control.

TICK = 0.1
"""How often the lanes are looked at. It is short beside any client's patience."""
LATE_FACTOR = 1.5
LATE_MARGIN = 0.2
"""A request is late past its lane's usual time times the factor, plus the margin. A limit aims at
that time too, since a pool needs a short queue if it is never to stand idle."""
SAMPLE = 24
"""How many requests are judged together. A mean of so many is good to about a fifth."""
LATE_STREAK = 48
"""So many late requests in a row are no accident, even where only two in three usually are."""
LUCKY_ONE_IN = 8
"""A pool may let a newcomer jump its queue, so a slowdown outlasts prompt answers this rare."""
TREND = 1.0
"""The span over which a rate, or the growth of a backlog, is judged."""
CLEAR_CHANGE = 1.5
"""A time or a rate has clearly changed once it differs by this factor."""
HEADROOM = 1.25
"""A limit has this many times the seats that it seems to need, and is loosened by as much."""
TOLERATED_LOSS = 0.1
"""The share of answers that a limit may seem to cost, or of clients that a queue may lose."""
TOLERATED_LOSS_ON_TRIAL = 0.5
"""While an old queue drains, a lane's part of the answers swings widely, so more is allowed."""
DRAINED = 2
"""The old queue is as good as gone once those inside are at most this many times the seats."""
TRIAL_ROUNDS = 3
"""The first to return are the quickest, so a trial is timed for this many answers' time."""
RETRIAL_FACTOR = 0.5
"""If clients are failed in spite of a limit, the next trial aims at this share of its time."""
BACKLOG_GROWTH = 2
"""A backlog is growing only once it is this many times the burst that began it."""
GAIN = 0.5
"""The most seats that one answer adds to a limit or takes from it."""
CALM = 5.0
"""A limit ends once nobody has waited for this long."""
NEW_USUAL_AFTER = 30.0
"""A lane that has been slower for this long, and is getting no worse, has a new usual time."""
STOPPING_GRACE = 1.0
"""Once the server has been told to stop, those who wait have this long to get their turn."""

# A saturated event loop.

SATURATED_AFTER = 0.5
"""The loop is saturated once it hasn't caught up for this long."""
WORTH_PACING = 0.002
"""Queueing a request takes about 0.3 ms of the loop. Pacing pays only well above that."""
BATCH = 0.02
"""The work that is let in at once, between two readings of the new requests."""
QUIET_TURNS = 6
"""The loop has caught up after so many turns with no new request. uvloop accepts one connection
in a turn, and that takes a few more to become a request."""

# Memory control.

MEMORY_TICK = 0.02
"""How often memory is read while requests run. A reading takes about 20 microseconds."""
NEGLIGIBLE = 256 * KIB
"""Less than this for each request is lost among a server's own buffers, so it counts as nothing."""
MEMORY_SAMPLE = 8
"""A need is judged by so many of the latest requests."""
FREED_BY_THE_END = 0.1
"""Memory that is freed up to this long before a request ends was given back by it."""
FIRST_GUESS = 256 * MIB
"""The first step of a burst on an unknown lane has one request for this much free memory."""
LONGEST_STEP = 0.3
"""A rise that goes on for longer is no request's buffer, but something like a model loading."""
HURRY_AFTER = 0.6
"""Steps then double at every reading, so that no request waits a second on a guess."""
UNEXPLAINED_RISE = 1 / 32
"""If memory rises by this share of the ceiling, lanes that took nothing are measured again."""
OVERSHOOT = 1.1
"""A lane with nothing running may pass the ceiling by this factor, so that it can be measured."""
TRY_AGAIN_AFTER = 60.0
"""A lane that has been shut out for this long may run one request, in case its need has fallen."""
LARGE_BUFFERS = 1 / 64
NEARLY_FULL = 0.75
"""The allocator is told to give memory back once a lane's requests take the first share of the
ceiling, or once the second is in use. Until then it is left as quick as it was."""
