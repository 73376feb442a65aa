"""Keeping a dependency's validation guarded while an app has ``dependency_overrides``.

With any override at all, FastAPI reads each dependency again for every request, and so makes new
validators. It has no hook for that, so we wrap the function that does it. The wrapper changes
nothing outside a protected request.
"""

from functools import cache, wraps
from typing import Any

from limits_middleware.frameworks import late_checks
from limits_middleware.frameworks.outermost import VISIT


@cache
def follow_overrides() -> None:
    from fastapi.dependencies import utils

    read = utils.get_dependant

    @wraps(read)
    def read_and_guard(**arguments: Any) -> Any:
        dependant, run = read(**arguments), late_checks.current.get(None)
        if run is not None and (route := run.scope[VISIT].picked) is not None:
            route.guard_again(dependant)
        return dependant

    utils.get_dependant = read_and_guard
