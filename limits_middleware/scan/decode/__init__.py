"""From the bytes that were sent to the bytes that a format's reader sees.

The Decoder counts the wire against max_body, inflates in bounded pieces, counts those too,
and turns UTF-16 and UTF-32 into UTF-8. No piece is ever larger than one step of work.
"""
