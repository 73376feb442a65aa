"""Writes store.sqlite and export.jsonl. Run it with the code of commit a4efa2e, in this folder."""

import time
from pathlib import Path

from demo_app.operations.exporting import export
from demo_app.service import Memory

FACTS = ["We met in Łódź.", "Η Αθήνα είναι μεγάλη.", "Lunch was 🍕", "Ada uses Atlas."]

with Memory("store.sqlite") as memory:
    for fact in FACTS:
        memory.remember(fact=fact, workspace="trips" if "Łódź" in fact else None)
    memory.run("remember", {"fact": "big numbers", "metadata": {"n": [1e15] * 3500}}, {})
    time.sleep(2)
    Path("export.jsonl").write_bytes(b"".join(export(memory.context)))
Path("store.sqlite.usage.jsonl").unlink()
