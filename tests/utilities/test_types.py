from unittest.mock import Mock

from utilities.types import wait_for_chunks


def test_a_stream_that_is_closed_before_its_first_chunk_is_cancelled():
    cancel = Mock()
    wait_for_chunks(lambda send: cancel).close()
    cancel.assert_called_once()
