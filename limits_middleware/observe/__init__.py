"""Telling the operator what was decided.

The gate reports each decision to one Observer, which logs it, calls the ``on_refusal`` hook and
updates the metrics. Labels and log keys come from the policy, never from a request, so their
number is bounded; and nothing that goes wrong here can affect a request.
"""
