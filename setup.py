"""The compiled scanner. It is optional: without a compiler, the Python scanner takes over."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The stable ABI doesn't cover free-threaded builds.
supported = not sysconfig.get_config_var("Py_GIL_DISABLED")
scanner = Extension(
    "limits_middleware.scan.json._json_c",
    sources=sorted(glob("limits_middleware/scan/json/c/*.c")),
    depends=sorted(glob("limits_middleware/scan/json/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # `optional` hides compile errors, so LIMITS_ENGINE=c turns it off.
    optional=os.environ.get("LIMITS_ENGINE") != "c",
)

setup(
    ext_modules=[scanner] if supported else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if supported else {},
)
