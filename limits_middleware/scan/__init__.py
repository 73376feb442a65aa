"""Finding out what is in a request. Nothing here waits, or touches a socket or a file.

An Inspection is fed the bytes of one body. A decoder undoes their coding, and the reader
for the route's format measures the result against the rules. Work that needs the outside
world comes back as steps (steps.py), which the caller carries out. It ends in a Verdict.
"""
