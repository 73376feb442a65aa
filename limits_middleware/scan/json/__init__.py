"""Measuring JSON without building its values.

The scanner is written twice, in python.py and in c/, so it is kept narrow: it walks the rules'
automaton, counts, and stops with an event where a watched value opens or closes. Everything
else is Python on top of those events. A Document turns them into refusals, and hands watched
values to the watchers; an Envelope reads who is calling in an RPC message.
"""
