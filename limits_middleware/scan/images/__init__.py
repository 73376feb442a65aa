"""Measuring images without decoding them.

A Watcher is fed one value as it arrives, as raw bytes or as base64. A Probe tells its kind from
the first bytes, and then walks its structure, skipping all but the few bytes that give a size.
It follows Pillow: wherever that would allocate for a larger image than we saw, we are wrong.
"""
