"""The service: its operations, the policy that they imply, and the Python way to call them."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from demo_app.errors import Problem, StartupError
from demo_app.operations import compile, explain, listing, recall, remember, transcript
from demo_app.operations.base import Context, Operation, Result, parse
from demo_app.operations.exporting import RECORD_RULES
from demo_app.operations.worker import Worker
from demo_app.store import enrichment, vectors
from demo_app.store.database import Database, read_state
from demo_app.usage import UsageLog
from limits_middleware import LimitExceeded, Policy, RoutePolicy, limits

if TYPE_CHECKING:
    from demo_app.operations.meaning import Meaning

_DEFINED: list[Operation[Any]] = [
    *(remember.remember, remember.remember_extracted, remember.relate, remember.forget),
    *(recall.recall, recall.recall_fused, explain.why, explain.entity, listing.list_memories),
    *(compile.compile_context, transcript.compile_transcript, compile.retrieve_source),
    listing.list_sources,
]
OPERATIONS = {operation.name: operation for operation in _DEFINED}
_WARN_FROM = 0.8


def build_policy(overrides: Mapping[str, int | str] | None = None) -> Policy:
    """Every transport gets the same rules, from the operations' own definitions."""
    rules = {name: operation.rules for name, operation in OPERATIONS.items()}
    table = Policy(limits=overrides).limits
    return Policy(
        [
            *(
                RoutePolicy(f"POST /{name}", fields=operation.rules, max_body=operation.max_body)
                for name, operation in OPERATIONS.items()
            ),
            RoutePolicy("POST /mcp", tools=rules, max_body=limits.MAX_COMPILE_BODY_BYTES),
            RoutePolicy("WS /ws", methods=rules, max_body=limits.MAX_COMPILE_BODY_BYTES),
            RoutePolicy(
                "POST /import",
                format="jsonl",
                fields=RECORD_RULES,
                max_body=limits.MAX_IMPORT_BODY_BYTES,
                max_line=limits.MAX_JSONL_LINE_BYTES,
                oversized_lines="skip",
            ),
            RoutePolicy("GET /export", max_concurrent=limits.MAX_EXPORTS),
        ],
        limits=overrides,
        max_memory=min(table.MAX_SERVICE_MEMORY, table.DEFAULT_MAX_MEMORY).name,
        max_values=1_000_000,  # No operation takes that many, so a flood of them ends early.
    )


class Memory:
    """The store, in process. Each operation is a method: ``memory.remember(fact="...")``.

    Methods block, and may be called from any thread. They raise LimitExceeded or Problem.
    """

    def __init__(
        self,
        db: str | os.PathLike[str],
        *,
        ingest_roots: Iterable[str | os.PathLike[str]] = (),
        embedder: str | None = None,
        limits: Mapping[str, int | str] | None = None,
    ) -> None:
        self.policy = build_policy(limits)
        table = self.policy.limits
        for default, most in recall.BUDGETS.values():
            if not 0 < table[default] <= table[most]:
                raise StartupError(
                    f"{default} must be from 1 to {table[most]}, not {table[default]}."
                )
        roots = [Path(root).resolve() for root in ingest_roots]
        for root in roots:
            if not root.is_dir():
                raise StartupError(f"the ingest root {root} is not a directory.")
        meaning = _load_embedder(embedder) if embedder else None
        self.context = Context(Database(Path(db), table), table, roots, meaning)
        if meaning is not None:
            with self.context.database.write() as connection:
                vectors.adopt(connection, meaning.fingerprint)
        self.usage = UsageLog(
            Path(f"{os.fspath(db)}.usage.jsonl"), table.MAX_USAGE_LOG_BYTES, table.MAX_USAGE_DAYS
        )
        self._worker = Worker(self.context)
        self._worker.start()

    def __getattr__(self, name: str) -> Callable[..., Result]:
        if name not in OPERATIONS:
            raise AttributeError(f"there is no operation {name!r}")

        def method(**arguments: Any) -> Result:
            given = {key.removesuffix("_"): value for key, value in arguments.items()}  # from_
            checked = self.policy.check(f"POST /{name}", given)
            rules = OPERATIONS[name].rules
            clamps = (key for key in given if key in rules and rules[key].clamp_max is not None)
            clamped = {f"/{key}": int(checked[key]) for key in clamps if checked[key] != given[key]}
            return self.run(name, checked, clamped)

        return method

    def run(self, name: str, arguments: object, clamped: Mapping[str, int]) -> Result:
        """For arguments that the policy has already admitted."""
        operation = OPERATIONS[name]
        try:
            result = operation.run(self.context, parse(operation.arguments, arguments))
        except (Problem, LimitExceeded) as error:
            self.usage.record(name, status_of(error), {})
            raise
        self.usage.record(name, 200, result)
        return result | {"clamped": dict(clamped)} if clamped else result

    def status(self) -> Result:
        table = self.policy.limits
        database = self.context.database
        with database.read() as db:
            state = read_state(db)
            queued = len(enrichment.queued(db))
            behind = enrichment.count_behind(db)
            unembedded = vectors.count_missing(db) if self.context.meaning else None
        quotas = ((state.facts, table.MAX_STORE_FACTS), (state.bytes, table.MAX_STORE_BYTES))
        return {
            **state._asdict(),
            "autograph_queued": queued,
            "autograph_behind": behind,
            "unembedded": unembedded,
            "pending_writes": database.pending_writes,
            **self.usage.report(),
            "warnings": [
                f"The store is at {used / max(cap, 1):.0%} of {cap.name}."
                for used, cap in quotas
                if used >= _WARN_FROM * cap
            ],
        }

    def close(self) -> None:
        self._worker.stop()
        self.context.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def status_of(error: Problem | LimitExceeded) -> int:
    return error.status if isinstance(error, Problem) else error.refusal.status


def _load_embedder(model: str) -> "Meaning":
    try:
        from demo_app.operations.meaning import Meaning
    except ImportError as error:
        raise StartupError(
            "--embedder needs an extra. In a checkout: pip install '.[embed]'"
        ) from error
    try:
        return Meaning(model)
    except Exception as error:  # each of the three libraries has errors of its own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise StartupError(f"can't load the embedder {model!r}: {cause}") from error
