"""The rules in their plainest form: parse the whole document, then measure it."""

import json
from collections import Counter


class Number(str):
    pass


class Members(list):
    pass


def parse(body):
    numbers = {"parse_int": Number, "parse_float": Number, "parse_constant": Number}
    return json.loads(body, object_pairs_hook=Members, **numbers)


def size(text):
    return len(text.encode("utf-8", "surrogatepass"))


def compact(value):
    if isinstance(value, Members):
        return "{" + ",".join(f"{compact(key)}:{compact(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(compact, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def walk(value, path=()):
    yield path, value
    if isinstance(value, list):
        for step, item in value if isinstance(value, Members) else enumerate(value):
            yield from walk(item, (*path, step))


def reaches(steps, path):
    return len(steps) >= len(path) and all(
        step == "[*]" if isinstance(taken, int) else step in ("*", taken)
        for step, taken in zip(steps, path, strict=False)
    )


def shapes(rules, path):
    here = [
        options
        for steps, options in rules.items()
        if len(steps) == len(path) and reaches(steps, path)
    ]
    onward = {
        list if steps[len(path)] == "[*]" else Members
        for steps in rules
        if len(steps) > len(path) and reaches(steps, path)
    }
    allowed = set(onward)
    for options in here:
        if not options or "max_json_bytes" in options:
            allowed |= {str, list, Members}
        if options.keys() & {"max_bytes", "max_chars", "max_total_bytes"}:
            allowed.add(str)
        if "max_items" in options and not onward:
            allowed |= {list, Members}
    return allowed or {str, list, Members}


def measures(document, rules):
    """(steps, option, measure, path) for every value that a rule measures."""
    sums = Counter()
    for path, value in walk(document):
        for steps in rules:
            if len(steps) != len(path) or not reaches(steps, path):
                continue
            found = {"max_json_bytes": size(compact(value))}
            if value is not None:
                sums[steps, "count"] += 1
                found["max_count"] = sums[steps, "count"]
            if isinstance(value, list):
                found["max_items"] = len(value)
            if type(value) is str:
                sums[steps, "bytes"] += size(value)
                found |= {"max_bytes": size(value), "max_chars": len(value)}
                found["max_total_bytes"] = sums[steps, "bytes"]
            yield from ((steps, option, measure, path) for option, measure in found.items())


def violations(document, rules, settings):
    """Every (rule, path) that is broken. The scanner reports the first in byte order."""
    found = {
        (option, path)
        for steps, option, measure, path in measures(document, rules)
        if measure > rules[steps].get(option, measure)
    }
    for count, (path, value) in enumerate(walk(document), 1):
        if type(value) in (str, list, Members) and type(value) not in shapes(rules, path):
            found.add(("shape", path))
        if count > settings["max_values"]:
            found.add(("max_values", path))
        if isinstance(value, list) and len(path) >= settings["max_depth"]:
            found.add(("max_depth", path))
        is_number = isinstance(value, Number) and value[-1].isdigit()
        if is_number and len(value) > settings["max_number_chars"]:
            found.add(("max_number_chars", path))
        if isinstance(value, Members) and any(
            size(k) > settings["max_key_bytes"] for k, _ in value
        ):
            found.add(("max_key_bytes", path))
    return found
