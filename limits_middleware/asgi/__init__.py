"""The middleware: the part of the library that speaks ASGI.

Each request gets a Ticket, with its route and its lease. A transport (held.py,
streamed.py or websocket.py) moves messages between the server and the app, and gets a verdict on
them from a glance or an inspection. ``Ticket.admit`` is the one way from a verdict to a running
request. A refusal goes out through refuse.py. Transports decide nothing themselves.
"""
