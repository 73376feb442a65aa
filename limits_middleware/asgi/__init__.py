"""The middleware: the part of the lifecycle that waits, and that speaks ASGI.

The gate gives each request a Ticket for its route. A transport (held.py, streamed.py or
websocket.py) moves messages between the server and the app, feeding what arrives to an
Inspection through an Intake. The ticket then turns the verdict into room to run, or into a
reply, which drain.py gets to the client. Transports decide nothing themselves.
"""
