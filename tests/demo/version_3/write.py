"""Writes store.sqlite and export.jsonl. Run it with the code of commit 30227b5, in this folder."""

import time
from pathlib import Path

from demo_app.operations.exporting import export
from demo_app.service import Memory

with Memory("store.sqlite") as memory:
    peace = memory.remember(fact="שָׁלוֹם", metadata={"language": "he"})["id"]
    ada = memory.remember(fact="Ada uses Atlas.")["id"]
    memory.relate(from_=ada, to=peace, relation="supports")
    memory.remember(fact="We met in Łódź.", workspace="trials of the page")
    memory.compile_context(query="q", token_budget=20, fragments=[{"content": "long " * 99}])
    time.sleep(2)
    Path("export.jsonl").write_bytes(b"".join(export(memory.context)))
Path("store.sqlite.usage.jsonl").unlink()
