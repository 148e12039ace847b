import pytest

from pass_table import PassTable


@pytest.mark.parametrize(
    ("tests", "failures", "skipped", "finished", "good"),
    [(3, 0, 1, True, True), (3, 1, 0, False, False), (3, 0, 3, True, False), (0, 0, 0, False, False)],
)
def test_a_run_is_good_only_if_something_passed_and_nothing_failed(tmp_path, tests, failures, skipped, finished, good):
    report, table = tmp_path / "junit.xml", PassTable()
    counts = f'tests="{tests}" failures="{failures}" errors="0" skipped="{skipped}" time="1.5"'
    report.write_text(f"<testsuites><testsuite {counts}/></testsuites>")
    assert table.enter("0.7.1", report, finished) is good
    assert ("FAILED" not in str(table)) is good


def test_a_session_that_never_reached_its_tests_shows_as_failed():
    table = PassTable()
    table.expect("0.7.1")
    assert "FAILED" in str(table)
