"""Tables as plain text."""

from downslope.results.text_tables import aligned


def test_columns_are_as_wide_as_their_longest_entries():
    rows = [("a", "1.5", "", "fixed"), ("{rate}", "10.25", "", "")]
    assert aligned(rows, " < = ><  <") == [" a      =   1.5  fixed", " {rate} = 10.25"]


def test_given_widths_line_up_a_table_that_is_printed_in_parts():
    assert aligned([("1", "too long")], "> >", [3, 4]) == ["  1 too long"]


def test_no_rows_give_no_lines():
    assert aligned([], "< >") == []
