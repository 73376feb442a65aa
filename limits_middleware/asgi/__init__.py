"""The part of the library that speaks ASGI.

guard.py gives each request a Ticket, and hands it to a transport. The transport moves messages
between the server and the app, and gets a verdict on them from scan/. The Ticket is the one way
from a verdict to a running request. It takes the room and the quota, and returns them at the end.

    guard.py       the ASGI app itself
    gate.py        what all of one guard's requests share
    ticket.py      one request; admission.py is the part of it that the app sees
    account.py     a ticket's dealings with its quotas
    held.py        the usual transport, which calls the app once the whole body has passed
    streamed.py    the transport for ``hold = false`` and for a dry run
    websocket.py   the transport for WebSockets
    body.py        what the two HTTP transports share
    intake.py      carries out an inspection's steps; turns.py lets other requests run meanwhile
    deadlines.py   cuts off a slow client; listener.py notices one that has left
    refuse.py      gets a refusal to a client that is still sending
    rewrite.py     calls the app with a request that was changed
    clients.py     names a client; hooks.py asks the app who that is
    view.py        what the guard needs to know of the app
    filler.py      tells a stream's first real bytes from its pings
    handler.py     answers a LimitExceeded that the app raises
"""
