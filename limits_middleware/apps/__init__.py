"""What can be seen of any app, whichever framework made it.

layers.py finds the app inside its middleware, routes.py and django.py list what it serves,
naming.py names the route of a request, and mismatches.py compares the routes with a policy's.
"""
