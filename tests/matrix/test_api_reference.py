import re

from api_reference import PAGE, ROOT, generate


def test_the_page_is_what_the_docstrings_give():
    assert PAGE.read_text("utf-8") == generate(), "run `python matrix/api_reference.py`"


def test_every_public_name_is_there():
    lines = (ROOT / "tests/data/public_interface.txt").read_text().splitlines()
    names = {line.partition("(")[0].rpartition(".")[2] for line in lines if line.startswith("verl_compat")}
    assert names - set(re.findall(r"`(?:async )?(?:\w+\.)?(\w+)", generate())) == {"__init__"}
