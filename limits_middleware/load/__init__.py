"""``limits-middleware load``: payloads made from a policy, sent to a server that should run it.

scenarios.py plans a payload for each cap, and asks an Inspection what the answer should be.
building.py makes those, from one of samples.py where there is one. runner.py sends them through
client.py and sockets.py, while watch.py samples the server. neighbour.py, traffic.py and
overload.py have the scenarios of many requests. judging.py says what the answers prove, and
report.py and plot.py show that.
"""
