import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from utilities.system.json_values import encode_in_pieces

JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda values: st.lists(values) | st.dictionaries(st.text(max_size=3) | st.integers(), values),
)


@given(JSON_VALUES)
def test_a_value_that_is_written_in_pieces_is_the_same_text(value):
    with patch.multiple("utilities.system.json_values", MAX_VALUES_AT_ONCE=3, ITEMS_AT_ONCE=2):
        assert "".join(encode_in_pieces(value, json.JSONEncoder())) == json.dumps(value)
