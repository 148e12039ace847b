"""The file that names the latest checkpoint, when a save is cut off."""

import pytest

from verl_compat.native.trainer import saving


def cut_off(folder, *, empties_the_file=False):
    latest = folder.with_name("latest_checkpointed_iteration.txt")
    with pytest.raises(KeyboardInterrupt), saving._keeping_latest(folder):
        if empties_the_file:
            latest.write_text("")
        raise KeyboardInterrupt
    return latest.read_text() if latest.exists() else None


def test_it_names_only_a_whole_checkpoint(tmp_path):
    for step in (2, 10):
        (tmp_path / f"global_step_{step}/actor").mkdir(parents=True)
        (tmp_path / f"global_step_{step}/data.pt").touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("10")

    assert cut_off(tmp_path / "global_step_12", empties_the_file=True) == "10"
    # Another run overwrites the latest checkpoint.
    assert cut_off(tmp_path / "global_step_10") == "2"
    assert cut_off(tmp_path / "global_step_2") is None
