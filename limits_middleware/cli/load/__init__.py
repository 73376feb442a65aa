"""``limits-middleware load``: oversized payloads, made from a policy and sent to a server.

scenarios.py plans a payload for each cap, and asks an Inspection what the answer should be.
runner.py sends them through client.py and judges the answers, while watch.py samples the server.
"""
