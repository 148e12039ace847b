"""The patch of `fix --diff` is made from the edits. git must make of it what `fix` would write."""

import subprocess

from hypothesis import HealthCheck, assume, given, settings, strategies as st

from verl_compat.check import rewriting
from verl_compat.check.findings import Edit, Source

TEXTS = st.lists(st.sampled_from(["a", "b\n", "\n", "c\r\n", "d\ne\nf\ng\nh\ni\nj\nk\n"]), max_size=12).map("".join)


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(TEXTS.filter(bool), st.data())
def test_git_applies_the_patch(project, text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)), min_size=2, max_size=8)))
    source = Source(project.write("a.txt", text.encode()), text)
    edits = (Edit(*span, data.draw(TEXTS)) for span in zip(places[::2], places[1::2], strict=False))
    source.add(0, "moved-key", "", [], "").edits = tuple(edits)
    new = rewriting.rewritten(source)
    assume(new != text and "\r" not in new.replace("\r\n", ""))  # a lone one is shown escaped
    patch = b"".join(rewriting.diff(source))
    subprocess.run(["git", "apply", "-p0", "--whitespace=nowarn"], input=patch, check=True)
    assert source.path.read_bytes() == new.encode()
