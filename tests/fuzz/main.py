"""The entry point for libFuzzer. Run it with `make fuzz`."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["limits_middleware"]):
    from tests.fuzz import targets

for number, seed in enumerate(targets.seeds()):
    Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, targets.run)
atheris.Fuzz()
