"""Fitting a preset's route to an app that says itself what the route takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from limits_middleware.fastapi.costs import Costs
from limits_middleware.fastapi.lookahead import LookAhead
from limits_middleware.fastapi.parameters import Parameter
from limits_middleware.fastapi.types import Field, Kind, Type, Way
from limits_middleware.policy.route import RoutePolicy, is_presets_amount
from limits_middleware.policy.schemas.shapes import reachable
from limits_middleware.rules.names import LimitTable, resolve
from limits_middleware.rules.rule import Rule
from limits_middleware.scan.formats import format_named


def fitted(
    top: RoutePolicy, body: Sequence[Parameter], names: LimitTable, max_body: int | None
) -> RoutePolicy:
    """``body`` and ``max_body`` are the app's own."""
    settings = dict(top.settings)
    fields = dict(top.fields)
    most = settings.get("max_body")
    if (
        max_body is not None
        and is_presets_amount(most)
        and max_body < resolve(most, "bytes", names)
    ):
        settings["max_body"] = max_body
    format = format_named(settings.get("format", "json"))
    if body and body[0].is_json == format.flat:  # The app takes another format here.
        fields = {}
        settings.pop("format", None)
    elif body and body[0].is_json and not (body[0].is_whole and _is_untyped(body[0].type)):
        fields = {path: replace(rule, any_shape=True) for path, rule in fields.items()}
        each = [fields | _defaults_for(model, fields, names) for model in _models_of(body)]
        if each and all(one == each[0] for one in each):
            fields = each[0]
        elif each:  # A default would suit only some branches of a union, so none gets one.
            fields |= _defaults_for(Type(), fields, names)
    elif is_presets_amount(settings.get("max_part_bytes")) and _has_other_files(body, fields):
        del settings["max_part_bytes"]
    return top.changed(settings=settings, fields=fields)


def _is_untyped(body: Type) -> bool:
    return body.bare.kind in (Kind.UNKNOWN, Kind.MAP)


def _has_other_files(body: Sequence[Parameter], fields: dict[str, Rule]) -> bool:
    """Whether the app takes a file under a name that the preset doesn't know."""
    others = (one.type for one in body if fields.keys().isdisjoint(one.names))
    return any(node.is_file for node in reachable(others, Type.children))


def _models_of(body: Sequence[Parameter]) -> list[Type]:
    """What the whole body may be. Several parameters are like one model's fields."""
    if body[0].is_whole:
        return [node for node in body[0].type.same_value() if node.kind is Kind.FIELDS]
    fields = []
    for one in body:
        info = one.field.field_info
        ways: list[Way] = [[name] for name in one.names]
        fields.append(Field(one.names[0], ways, one.type, info.is_required(), info.default))
    return [Type(kind=Kind.FIELDS, fields=fields)]


def _amount(names: LimitTable, given: object) -> int:
    return int(resolve(given, "items", names, signed=True))


def _defaults_for(model: Type, fields: dict[str, Rule], names: LimitTable) -> dict[str, Rule]:
    """A preset's default goes into a field that the model has, unless the model asks for less."""
    declared = {way[0]: field for field in model.fields for way in field.ways}
    changed: dict[str, Rule] = {}
    for path, rule in fields.items():
        if rule.default is None or not is_presets_amount(rule.default) or "." in path:
            continue
        pool = [path, *(other for other in fields if rule.pool and fields[other].pool == rule.pool)]
        name = next((name for name in pool if name in declared), None)
        if name is None and model.inside.keys() - declared.keys():
            continue  # The model allows other keys, and the app may pass them on.
        if len({*pool}) > 1 and all(
            declared.get(one) and declared[one].default is None for one in pool
        ):
            continue  # It has every field of the pool, and leaves each to the server.
        changed |= {other: replace(fields[other], default=None, pool=None) for other in pool}
        if name is not None:
            field = declared[name]
            amount = _amount(names, rule.default)
            asks_for_less = isinstance(field.default, int) and 0 <= field.default <= amount
            refuses = LookAhead(Costs(field.type), enough=0).look(field.type, amount)
            own = (one for node in field.type.same_value() for one in node.rules)
            caps = (cap for one in own for cap in (one.clamp_max, one.max_value) if cap is not None)
            tightest = min([rule.default, *caps], key=partial(_amount, names))
            default = None if asks_for_less or refuses or field.is_required else tightest
            changed[name] = replace(fields[name], default=default, pool=None)
    return changed
