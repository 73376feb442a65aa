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
    "dearest",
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

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    import_module(f"benchmarks.{name}").main()
