"""Overload control and memory control: they watch requests, and decide how many may go in.

Both work on lanes. A lane is one of the app's routes, or one MCP tool or model within a route.

    lane.py       one lane: its requests, their times, and its seats
    lanes.py      the bounded table of lanes
    overload.py   finds a queue inside the app, and limits the lanes that feed it
    evidence.py   tells whether clients are being failed
    threads.py    as many seats as there are threads, for ``def`` handlers
    pacer.py      takes a saturated event loop's backlog into our queues
    memory.py     measures memory, and lets a request in when its need fits
    demand.py     what one lane's requests have been seen to need
    shutdown.py   notices that the server has been told to stop
    gauge.py      reads how much memory is in use
    constants.py  the tuned numbers that the rules share, each with its reason
    control.py    holds these together, and gives them the time

A Lane, a Demand and the Threads are pools, and the controllers only decide what fits in them. So
waiting, fairness and refusals come from capacity/.
"""
