from functools import cache

import pytest

from tests.support import vision


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from the name of a tiny multimodal checkpoint to its folder."""
    return cache(lambda name: vision.save_checkpoint(tmp_path_factory.mktemp("vision"), name))
