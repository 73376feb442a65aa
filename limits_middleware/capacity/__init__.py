"""What the requests of one middleware share: the budget, disk and seats.

There are three ideas. A Pool is an amount with shares, and does arithmetic only. A FairQueue
orders those who wait for one pool. A Lease is what one request has taken, and closing it returns
everything. Capacity lists the pools, and has a queue for each one that somebody waits for.

Whoever returns room, or makes a pool larger, also admits the waiters that now fit. A request that
could use either of two pools waits in both queues. Nothing here speaks ASGI, or knows a controller.
"""
