import numpy as np
import pytest

from tracetune.peer import relative_error

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        ([1, -3], [1, -4], 0.25),
        ([0.5], [0], 0.5),
        ([], [], 0),
        ([NAN, INF, 1], [NAN, INF, 2], 0.5),
        ([NAN], [1], INF),
        ([1], [NAN], INF),
        ([INF], [-INF], INF),
        ([1, 1], [1], INF),
    ],
)
def test_the_relative_error_hides_no_difference(ours, theirs, error):
    assert relative_error([np.array(ours)], [np.array(theirs)]) == error
