"""Quotas: what each client may use over a period.

A request reserves an amount when it is admitted, and settles for what it really used when it ends.
Both are lists of changes to counts. The counts are kept in this process, in a file that a server's
workers share, or in Valkey or Redis.
"""
