"""Folders with only what tells a verl from other packages, for the tests of finding, fetching and sending one."""

import zipfile

import pytest


def files(version):
    return {"verl/__init__.py": f"WHO = {version!r}\n", "verl/version/version": f"{version}\n"}


def write(folder, version="0.6.1", more=()):
    for name, text in {**files(version), **dict(more)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def wheel(folder, version):
    info = f"verl-{version}.dist-info"
    about = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: verl\nVersion: {version}\nRequires-Dist: numpy<0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"verl-{version}-py3-none-any.whl", "w") as archive:
        for name, text in {**files(version), **about}.items():
            archive.writestr(name, text)


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "verl_compat"
