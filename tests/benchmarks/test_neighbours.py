import json

import pytest

from benchmarks.neighbours.heavy_requests import HEAVY_REQUESTS


@pytest.mark.parametrize("heavy", HEAVY_REQUESTS, ids=lambda heavy: heavy.name)
def test_each_heavy_request_is_json_that_follows_its_scale(heavy):
    smaller, larger = heavy.encode(0.01), heavy.encode(0.1)
    assert smaller != larger
    assert isinstance(json.loads(smaller.splitlines()[0]), dict)
