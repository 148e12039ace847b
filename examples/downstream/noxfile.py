"""A project's own matrix: its tests, on each verl release. Run it with `nox -f examples/downstream/noxfile.py`."""

import nox

from verl_compat.testing.nox import RELEASES, install_verl

VERL_COMPAT = "../..[testing]"  # wherever your project gets verl_compat from


@nox.session(venv_backend="uv|venv")
@nox.parametrize("verl", RELEASES)
def tests(session, verl):
    install_verl(session, verl)
    session.install(VERL_COMPAT)
    session.run("pytest")
