"""The import contract orders the folders. This holds the modules inside them."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_form_a_cycle_even_through_imports_for_typing():
    graph = grimp.build_graph("limits_middleware", "demo_app", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # It raises CycleError.
    assert order.index("limits_middleware.capacity.pool") < order.index("limits_middleware")
