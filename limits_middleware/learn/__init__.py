"""How large real requests are, and the policy that follows from that.

A Recorder takes samples off the event loop. measuring.py reads one into a route's tree of Fields
(tree.py), whose Measures (measure.py) have the sizes. folder.py keeps those on disk, and
learning.py turns them into a policy.
"""
