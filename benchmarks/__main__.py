"""`make bench`, or some of it: `make bench ARGS="speed cost"`. It needs Linux."""

import sys
from importlib import import_module

BENCHMARKS = (
    "speed",
    "throughput",
    "starting",
    "uploads",
    "cost",
    "memory",
    "hungry",
    "formats",
    "images",
    "costliest",
    "adoption",
    "bursts",
    "fairness",
    "overload",
    "healthy",
    "simulated",
    "quotas",
    "store",
    "compare",
    "chart",
)

unknown = set(sys.argv[1:]) - set(BENCHMARKS)
if unknown:
    sys.exit(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    import_module(f"benchmarks.{name}").main()
