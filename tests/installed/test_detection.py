"""detect, has and require, on real wheels that are relabelled as checkouts and forks label themselves."""

import importlib
import shutil
import sys
import warnings

import pytest
from packaging.version import Version

from verl_compat import ConfigError, UnavailableError, VerlCompatWarning, detect, has, require
from verl_compat.catalog import RELEASES

pytestmark = pytest.mark.wheels


@pytest.fixture
def relabelled(tmp_path, monkeypatch):
    """Puts a wheel's verl on the path, with no distribution metadata and another version file."""
    from wheels import unpacked

    def put(release, version):
        shutil.copytree(unpacked(release) / "verl", tmp_path / "verl")
        (tmp_path / "verl/version/version").write_bytes(version.encode())
        monkeypatch.delitem(sys.modules, "verl", raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
        return tmp_path / "verl"

    return put


@pytest.mark.parametrize("release", RELEASES)
def test_a_development_version_is_placed_by_what_it_holds(relabelled, release):
    path = relabelled(release, "0.8.0.dev\n")
    assert (detect().version, detect().path, detect().release) == (Version("0.8.0.dev"), path, release)
    assert has("legacy_workers") == (release in RELEASES[:4])
    assert has("separation") == (release in RELEASES[3:])
    assert "verl" not in sys.modules


def test_a_fork_with_its_own_number_and_a_version_file_saved_on_windows(relabelled):
    relabelled("0.6.0", "\ufeff0.5.0.post2\r\n")
    assert (str(detect().version), detect().release) == ("0.5.0.post2", "0.6.0")


def test_a_newer_release_is_tried_with_one_warning(relabelled):
    relabelled("0.9.1", "0.10.0.dev")
    with pytest.warns(VerlCompatWarning, match="newer than 0.9.1"):
        detect()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert has("v1_trainer")
        assert detect().release == "0.9.1"


def test_a_folder_with_only_yaml_is_not_the_feature(relabelled):
    assert (relabelled("0.7.1", "0.7.1") / "experimental/fully_async_policy").is_dir()
    assert not has("fully_async")
    assert not has("verl.experimental.fully_async_policy")
    with pytest.raises(UnavailableError, match=r"verl 0\.7\.1 has no fully_async\. It is in 0\.8\.0 to 0\.9\.1"):
        require("fully_async")


def test_dotted_paths_and_typos(relabelled):
    relabelled("0.7.0", "0.7.0")
    assert has("verl.trainer.ppo.ray_trainer.RayPPOTrainer._update_actor")
    assert not has("verl.utils.net_utils.get_free_port")
    with pytest.raises(ConfigError, match="Did you mean DataProto"):
        has("DataPorto")


def test_an_unreadable_version_names_its_file(relabelled):
    relabelled("0.7.0", "main")
    with pytest.raises(UnavailableError, match="version/version"):
        detect()


def test_a_checkout_folder_named_verl_is_not_verl(tmp_path, monkeypatch):
    if has("DataProto"):
        pytest.skip("verl is installed")
    (tmp_path / "verl/verl").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert not has("DataProto")
    with pytest.raises(UnavailableError, match="which is not verl's package"):
        require("DataProto")
