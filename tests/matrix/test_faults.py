import pytest

import plant_faults
from faults import faults_in


@pytest.mark.parametrize(
    ("source", "planted"),
    [
        ("x = a < b", {"x = a <= b"}),
        ("x = a and (not b)", {"x = a or not b", "x = a and b"}),
        ("x = min(a, 1)", {"x = max(a, 1)", "x = min(a, 2)"}),
        ("a.b = True", {"pass", "a.b = False"}),
        ("raise Error(f'{a + 1}', 2)", {"pass"}),
    ],
)
def test_each_fault_changes_one_thing_and_no_message(source, planted):
    assert {fault.planted_in(source) for fault in faults_in(source)} == planted


@pytest.mark.parametrize("module", plant_faults.TESTS)
def test_the_listed_modules_and_their_tests_exist(module):
    assert (plant_faults.ROOT / "verl_compat" / module).is_file()
    assert all(list((plant_faults.ROOT / "tests").glob(pattern)) for pattern in plant_faults.TESTS[module].split())
