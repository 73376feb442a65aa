"""What the requests of one middleware share: memory, disk, seats and quotas.

The Ledger does the arithmetic, and never waits. The WaitQueue keeps the order, and does no
arithmetic. A Lease is one request's handle on both, and closing it returns all that it took.
A Buffer keeps a body's bytes under a lease, in memory or in the spool. Nothing polls: whoever
gives room back also wakes the waiters that it lets in. Nothing here speaks ASGI.
"""
