"""How the two files beside this were made: run it in a checkout of commit 0b14ff9."""

import json
import time
from pathlib import Path

from demo_app.service import Memory

HERE = Path(__file__).parent

if __name__ == "__main__":
    with Memory(HERE / "store.sqlite") as memory:
        first = memory.remember(fact="Ada maintains Atlas.", metadata={"team": "é"})["id"]
        links = [{"target": first, "relation": "supports"}]
        memory.remember(fact="Atlas uses SQLite.", links=links, ttl_seconds=90 * 365 * 86_400)
        memory.remember(fact="数据库备份每天凌晨三点运行。")
        memory.remember(fact="long " * 500, embed=False)
        time.sleep(1)
        memory.remember_extracted(text="\n".join(f"Dropped{n} exists" for n in range(70)))
        memory.forget(id=memory.remember(fact="gone")["id"])
        fragments = [{"content": "left out"}, {"media": {"mime": "a/b", "bytes_b64": "AAAA"}}]
        compiling = {"query": "q", "token_budget": 0, "fragments": fragments}
        handles = memory.compile_context(**compiling)["retrieval_handles"]
        time.sleep(1)
        cursor = memory.list_memories(limit=1)["next_cursor"]
        calls = [
            *(("retrieve_source", {"handle": handle}) for handle in handles),
            ("compile_context", compiling),
            ("list_memories", {"filter": {"team": "é"}}),
            ("recall", {"query": "who maintains atlas?"}),
            ("recall_fused", {"query": "sqlite"}),
            ("why", {"decision": first}),
            ("entity", {"name": "Atlas"}),
            ("remember", {"fact": "Ada maintains Atlas."}),
        ]
        answers = [(name, given, getattr(memory, name)(**given)) for name, given in calls]
        page = memory.list_memories(limit=1, cursor=cursor)["memories"]
        answers.append(("list_memories", {"limit": 1, "cursor": cursor}, {"memories": page}))
    (HERE / "answers.json").write_text("[\n" + ",\n".join(map(json.dumps, answers)) + "\n]\n")
    (HERE / "store.sqlite.usage.jsonl").unlink()
