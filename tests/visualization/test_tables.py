"""Tables for a terminal."""

from wcwidth import wcswidth

from mfc_np.visualization.tables import format_table


def test_wide_or_combining_characters_are_aligned():
    lines = format_table([["class", "AP"], ["红细胞", "1.0"], ["e\u0301", "22.0"]]).splitlines()
    assert [wcswidth(line) for line in lines] == [12] * 3


def test_one_long_name_does_not_widen_its_column():
    actual = format_table([["class", "AP"], ["cat", "1.0"], ["x" * 200, "3.0"]]).splitlines()
    assert actual == ["class   AP", "cat    1.0", "x" * 200 + "  3.0"]
