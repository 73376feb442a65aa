"""zstd, under the name that this Python has for it."""

import sys
from importlib import import_module

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
zstd = import_module(ZSTD)
