"""A warning points to the user's line."""

import inspect

import pytest

from jaxcp.data.records import records_to_frame


def test_warning_from_nested_call_points_to_caller():
    # Unwrapping removes the frame of the tests' type check, which users do not have.
    with pytest.warns(UserWarning, match="lack the keys") as caught:
        inspect.unwrap(records_to_frame)([{"a": 1, "b": 2}, {"a": 1}], ["a", "b"])
    assert caught[0].filename == __file__
