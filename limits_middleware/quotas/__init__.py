"""Quotas: what each client may use over a period.

A request is charged what is known of it when it is admitted, and the rest when it ends. Meanwhile
an estimate of its tokens is reserved, in a count of its own. All of these are changes to counts.

    counts.py       a count, a change, and the counts in this process's memory
    reservation.py  one request's changes, its refusal and its headers
    keeper.py       chooses where counts are kept, and keeps memory and the store in step
    store.py        gets each change to a store exactly once, whatever fails
    in_file.py      a store in a SQLite file
    in_valkey.py    a store in Valkey or Redis
    service.py      which service this is, and so which file is its own
    meter.py        estimates a request's tokens, and reads what its answer used
    usage.py        where vendors and gateways put that in an answer
"""
