"""What to admit: policies as people write them, and as requests run against them.

A Policy and its RoutePolicy list keep what was written, so that they can be merged and listed.
compiled.py resolves that once into Routes, each with the Plan for its inspections and its
dialect, and matching.py finds a request's route. Every mistake is found when a policy is built.
"""
