"""How large real requests are, and the policy that follows from that.

recording.py copies some requests, and a Recorder takes them off the event loop. measuring.py
reads one, as walking.py gives its values, into a route's tree of Fields (tree.py), whose
Measures (measure.py) have the sizes. folder.py keeps those on disk, and learning.py turns them
into a policy.
"""
