"""The scanner, held against json.loads and a parse-then-measure reference."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from limits_middleware import LimitExceeded, Rule
from tests.support import reference, samples
from tests.support.harness import dumps, route, verdict

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4)
    ),
    max_leaves=12,
)


def refusal_of(policy, body):
    try:
        policy.check("POST /x", body)
    except LimitExceeded as error:
        return error.refusal
    return None


@pytest.mark.parametrize("seed", range(3))
def test_verdicts(seed):
    rng, rules_seen = random.Random(seed), set()
    for _ in range(150):
        rules, caps = samples.rules(rng), samples.settings(rng)
        policy = route(fields=samples.fields(rules), **caps)
        for _ in range(6):
            body = samples.document(rng)
            broken = reference.violations(reference.parse(body), rules, caps)
            refusal = refusal_of(policy, body)
            rules_seen.add(refusal and refusal.rule)
            if refusal is None:
                assert not broken, body
            else:
                pointers = {(rule, "".join(f"/{step}" for step in path)) for rule, path in broken}
                assert (refusal.rule, refusal.pointer) in pointers, body
    assert rules_seen >= {None, "shape", *samples.OPTIONS, *caps}


def test_one_verdict_for_any_chunking():
    rng, kinds = random.Random(1), set()
    for _ in range(150):
        fields = samples.fields(samples.rules(rng))
        fields[rng.choice(["$.*", "$[*]"])] = Rule(clamp_min=1, clamp_max=9, max_json_bytes=2000)
        policy = route(fields=fields, max_body=rng.choice([2000, 4000]), **samples.settings(rng))
        body = samples.document(rng)
        outcome = verdict(policy, samples.damaged(rng, body) if rng.random() < 0.3 else body)
        kinds.add(outcome["rule"] if isinstance(outcome, dict) else outcome == body)
    assert kinds >= {True, False, "malformed", "shape", "max_values", "max_json_bytes"}


@seeded
@given(values, st.booleans(), st.sampled_from([None, 2]))
def test_sizes(value, ascii_only, indent):
    body = dumps(value, ensure_ascii=ascii_only, indent=indent)
    for _, option, measure, _ in reference.measures(reference.parse(body), {(): {}}):
        assert refusal_of(route(fields={"$": {option: measure}}), body) is None
        if measure:
            assert refusal_of(route(fields={"$": {option: measure - 1}}), body).rule == option


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_it_accepts_what_json_loads_accepts(encoding):
    rng, policy, accepted = random.Random(encoding), route(format="json"), 0
    for _ in range(1200):
        body = samples.damaged(rng, samples.text(rng).encode(encoding))
        try:
            json.loads(body or b"0")
        except ValueError:
            assert refusal_of(policy, body).rule == "malformed", body
        else:
            accepted += 1
            assert refusal_of(policy, body) is None, body
    assert accepted
