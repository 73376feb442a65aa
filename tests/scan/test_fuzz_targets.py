import random

import pytest

from tests.fuzz import targets
from tests.support import samples

pytest.importorskip("limits_middleware.scan.json._json_c", reason="not built: no C compiler")


def test_the_fuzz_targets_hold_on_their_seeds_and_on_damaged_copies():
    rng = random.Random(0)
    for seed in targets.seeds():
        targets.run(seed)
        for _ in range(20):
            targets.run(seed[:2] + rng.randbytes(1) + samples.damaged(rng, seed[3:]))
