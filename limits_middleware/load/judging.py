"""What the answers prove. A scenario has held, has failed, or says nothing about the guard."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple, TypeAlias

from limits_middleware.load.client import Outcome
from limits_middleware.load.payloads import size_of
from limits_middleware.load.scenario import Scenario

Result: TypeAlias = dict[str, Any]
"""One scenario, as --json prints it."""

HELD = "held"
FAILED = "failed"
INCONCLUSIVE = "inconclusive"
NEEDS_A_SAMPLE = "the app rejects a legal payload: see what it said, and fit --sample or -H to that"
_NEEDS_A_PATH = "the app has no such path: give a real one with --sample, or check the URL"
_ADVICE = {
    **dict.fromkeys((401, 403), "it was turned away: add credentials with -H, or check them"),
    **dict.fromkeys((404, 405, 301, 302, 307, 308), _NEEDS_A_PATH),
    429: "a quota or a seat refused it first: lower --concurrency, or raise those for the test",
    503: "the server was too busy to judge it: lower --concurrency",
}
_REFUSALS = (408, 413, 414, 431)  # whoever sent them, the payload didn't get in
_GONE = ("no server", "timeout", "never cut")


class Finding(NamedTuple):
    outcome: str
    why: str = ""
    """The failure, or what to do for a conclusion."""


def status_of(outcome: Outcome) -> int:
    """A refusal's own, where its protocol wraps it in a 200."""
    return int(outcome.refusal.get("status") or outcome.status or 0)


def trouble_with(outcome: Outcome) -> Finding | None:
    """What any request can meet, before its own point is reached."""
    status = status_of(outcome)
    if outcome.error in _GONE:
        return Finding(FAILED, outcome.error)
    if status >= 500 and status != 503:
        return Finding(FAILED, "server error")
    return Finding(INCONCLUSIVE, _ADVICE[status]) if status in _ADVICE else None


def judge(scenario: Scenario, outcome: Outcome) -> Finding:
    expected = scenario.expected
    trouble = trouble_with(outcome)
    if trouble:
        return trouble
    if scenario.kind == "abandoned":
        return Finding(HELD)
    if outcome.error == "not cut yet":
        return Finding(
            INCONCLUSIVE, f"a slow body needs a --duration of {scenario.patience + 5:.0f}"
        )
    if outcome.status is None:
        return Finding(
            INCONCLUSIVE, "the connection broke before an answer: is a proxy in between?"
        )
    if scenario.kind == "slow":
        is_cut = status_of(outcome) == 408
        return (
            Finding(HELD) if is_cut else Finding(INCONCLUSIVE, "it was answered before it was read")
        )
    if scenario.kind in ("at cap", "sample"):
        if expected and outcome.refusal and expected.detail.encode() in outcome.start:
            return Finding(FAILED, "a legal request was refused")
        return Finding(HELD) if outcome.is_success else Finding(INCONCLUSIVE, NEEDS_A_SAMPLE)
    # An app's own 400 or 422 comes after it has read and parsed the payload.
    names_the_limit = expected and expected.limit and expected.limit.encode() in outcome.start
    is_refused = outcome.refusal or outcome.status in _REFUSALS or names_the_limit
    return Finding(HELD) if is_refused else Finding(FAILED, "got through")


def together(findings: Sequence[Finding]) -> Finding:
    """One failure fails it. Otherwise one answer that proves something is enough."""
    order = (FAILED, HELD, INCONCLUSIVE)
    return min(findings, key=lambda finding: order.index(finding.outcome))


def result_of(
    scenario: Scenario,
    outcomes: Sequence[Outcome],
    finding: Finding | None = None,
    expected: str = "",
) -> Result:
    finding = finding or together([judge(scenario, outcome) for outcome in outcomes])
    if not expected and scenario.kind == "oversized" and (refusal := scenario.expected):
        expected = f"{refusal.status} {refusal.rule}"
    sent = {
        framing: round(median([o.sent for o in outcomes if o.chunked == chunked] or [0]))
        for framing, chunked in (("declared", False), ("chunked", True))
    }
    result = {
        "scenario": scenario.name,
        "route": scenario.route,
        "kind": scenario.kind,
        "size": size_of(scenario.body),
        "expected": expected or {"slow": "408", "abandoned": "left"}.get(scenario.kind, "admitted"),
        "answers": dict(Counter(map(answer_of, outcomes))),
        "bytes_sent": sent,
        "response_bytes": max((outcome.response_bytes for outcome in outcomes), default=0),
        "latency_ms": percentiles([outcome.seconds for outcome in outcomes]),
        "probe_ms": None,
        "probe_failures": 0,
        "peak_rss": None,
        "note": _what_the_app_said(outcomes) if finding.why == NEEDS_A_SAMPLE else "",
    }
    return conclude(result, finding)


def _what_the_app_said(outcomes: Sequence[Outcome]) -> str:
    text = " ".join(outcomes[0].start[:160].decode(errors="replace").split()) if outcomes else ""
    return text and "it said " + "".join(filter(str.isprintable, text))


def conclude(result: Result, finding: Finding) -> Result:
    result["outcome"] = finding.outcome
    result["failure"] = finding.why if finding.outcome == FAILED else None
    result["advice"] = finding.why if finding.outcome == INCONCLUSIVE else None
    return result


def answer_of(outcome: Outcome) -> str:
    refusal = outcome.refusal
    if refusal:
        return f"{refusal['status']} {refusal['rule']}"
    is_rpc_error = outcome.status == 200 and not outcome.is_success
    return "an RPC error" if is_rpc_error else str(outcome.status or outcome.error)


def percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    ordered = sorted(seconds)
    if not ordered:
        return None
    shares = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    return {
        name: round(1000 * ordered[min(int(share * len(ordered)), len(ordered) - 1)], 1)
        for name, share in shares.items()
    }
