"""The vocabulary of a policy, and the automaton that its rules become.

options.py lists everything that a policy can say. A Rule gives options to the values at one
path, and its amounts may be named limits, which names.py resolves for each policy. table.py
compiles the rules into an automaton, so that a scanner never compares paths.
"""
