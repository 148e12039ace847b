"""A save that is killed before each of its changes to the disk, in turn. No Ray is started."""

import itertools
import json
import os
import shutil
import sys
import traceback
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from verl_compat import VerlCompatError
from verl_compat.checkpoints import anywhere, of_groups, output_folder, overwriting, resuming, saving

pytestmark = [
    pytest.mark.verl,
    pytest.mark.sampled("0.6.1", "0.9.1"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

KILLED = 9
NODES = ("driver", "other")
SHARD = "model_world_size_2_rank_0.pt"
TORCHS_ERROR = "[enforce fail at inline_container.cc:664] . unexpected pos 704 vs 598"


def on(node, value):
    return Path(str(value).replace("/driver/", f"/{node}/")) if isinstance(value, Path) else value


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The output folder, of which each of two nodes has its own."""

    def there(node, value):
        return [on(node, path) for path in value] if isinstance(value, list) else on(node, value)

    def run(disks, step, *given):
        return [step(*(there(disk or "driver", value) for value in given)) for disk in disks]

    monkeypatch.setattr(overwriting.Disks, "each", lambda _, *call: run(("driver", "other", "driver"), *call))
    monkeypatch.setattr(anywhere, "disks", lambda: [anywhere.HERE, "driver", "other"])
    monkeypatch.setattr(anywhere, "on", run)
    return tmp_path / "disks/driver/saved"


class Group:
    def __init__(self, weights):
        self.weights = weights

    def save_checkpoint(self, path, *_):
        for node in NODES:
            on(node, Path(path)).mkdir(parents=True, exist_ok=True)
            with on(node, Path(path, SHARD)).open("w") as file:
                if self.weights == "too large":
                    raise RuntimeError(TORCHS_ERROR)
                file.write(self.weights)


def groups(actor, critic=None):
    return {"actor": Group(actor), "critic": Group(critic or actor)}


def config_for(root, **trainer):
    section = {"default_local_dir": str(root), "resume_mode": "auto", "save_freq": 1, **trainer}
    return OmegaConf.create({"trainer": section})


def trainer_for(root, roles, step=2, **settings):
    class Copied:
        """A project's copy of verl's trainer, which writes in verl's order."""

        config, global_steps = config_for(root, **settings), step

        def _save_checkpoint(self):
            folder = root / f"global_step_{self.global_steps}"
            for role, group in roles.items():
                group.save_checkpoint(folder / role)
            with zipfile.ZipFile(folder / "data.pt", "w") as file:
                file.writestr("place", roles["actor"].weights)
            (root / resuming.LATEST_FILE).write_text(str(self.global_steps))

        def _load_checkpoint(self):
            return resuming.checkpoint(self.config)

    return Copied()


def guarded(*args, **options):
    trainer = trainer_for(*args, **options)
    saving.guard(trainer, nullcontext)
    return trainer


def restarted(root):
    """The checkpoint that a new job resumes from."""
    trainer = guarded(root, {})
    output_folder.settle(trainer.config)
    output_folder.recover(trainer.config)
    with output_folder.held(trainer.config):
        return trainer._load_checkpoint()


def weights_in(folder):
    return {on(node, folder / role / SHARD).read_text() for node in NODES for role in ("actor", "critic")}


def add_users_files(folder):
    files = [folder / "notes.txt", folder / "actor/scores.csv"]
    for file in files:
        file.write_text("mine")
    return files


def each_kill(root, save):
    """Yields after each try, with the disks as the killed process has left them. The last try is not killed."""
    disks = root.parents[1]
    disks.mkdir(exist_ok=True)
    before = shutil.copytree(disks, disks.with_name("before"))
    for count in itertools.count():
        status = run_killed(save, count)
        assert status in (0, KILLED)
        yield
        if status == 0:
            return
        shutil.rmtree(disks)
        shutil.copytree(before, disks)


def run_killed(save, count):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    changes = itertools.count()

    def kill(event, given):
        is_new = event == "os.mkdir" and not os.path.exists(given[0])
        writes = event == "open" and given[1] in ("w", "wb")
        if (is_new or writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(changes) == count:
            os._exit(KILLED)

    try:
        sys.addaudithook(kill)
        save()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def test_workers_load_the_old_checkpoint_or_the_new_one(root):
    config, seen = config_for(root), []
    of_groups.save(config, groups("old"), root, 1)
    mine = add_users_files(root)

    for _ in each_kill(root, lambda: of_groups.save(config, groups("new"), root, 2)):
        assert len({file.read_text() for file in root.glob(f"[!.]*/{SHARD}")}) <= 1, "nor may others find a mixture"
        seen += weights_in(of_groups.check(config, groups(""), root, as_configured=False))
        assert [file.read_text() for file in mine] == ["mine"] * 2

    assert [weights for weights, _ in itertools.groupby(seen)] == ["old", "new"]
    assert sorted(os.listdir(root)) == ["actor", "critic", "notes.txt", "verl_compat.json"]


def test_workers_without_a_critic_leave_no_earlier_critic(root):
    of_groups.save(config_for(root), groups("old"), root, 1)
    of_groups.save(config_for(root), {"actor": Group("new")}, root, 2)

    with pytest.raises(FileNotFoundError, match="critic"):
        of_groups.check(config_for(root), groups(""), root, as_configured=False)


def test_a_trainer_that_overwrites_a_step_resumes_the_old_checkpoint_or_the_new_one(root):
    trainer_for(root, groups("old"))._save_checkpoint()
    mine, seen = add_users_files(root / "global_step_2"), []

    for _ in each_kill(root, guarded(root, groups("new"))._save_checkpoint):
        folder = restarted(root)
        (weights,) = weights_in(folder)
        assert zipfile.Path(folder / "data.pt", "place").read_text() == weights
        assert (folder / "verl_compat.json").exists() == (weights == "new"), "the old one is of format 1"
        assert [file.read_text() for file in mine] == ["mine"] * 2
        assert not any(on(node, folder / name).exists() for node in NODES for name in (".old", ".replaced"))
        seen.append(weights)

    assert [weights for weights, _ in itertools.groupby(seen)] == ["old", "new"]


def test_a_first_checkpoint_is_resumed_as_soon_as_it_is_whole(root):
    seen = []
    for _ in each_kill(root, guarded(root, groups("new"))._save_checkpoint):
        seen.append(restarted(root))
        assert bool(seen[-1]) == (root / "global_step_2/data.pt").exists()

    assert set(seen) == {None, root / "global_step_2"}
    assert json.loads((seen[-1] / "verl_compat.json").read_text())["format"] == 3


def test_with_a_limit_of_one_the_last_checkpoint_goes_after_the_next_on_each_node(root):
    roles = groups("old")
    trainer = guarded(root, roles, step=1, max_actor_ckpt_to_keep=1, max_critic_ckpt_to_keep=1)
    trainer._save_checkpoint()
    trainer.global_steps = 2
    roles.update(groups("new"))

    for _ in each_kill(root, trainer._save_checkpoint):
        assert weights_in(restarted(root)) in ({"old"}, {"new"})

    assert not any(on(node, root / "global_step_1/actor").exists() for node in NODES)


def test_a_higher_limit_holds_on_each_node(root):
    trainer = guarded(root, groups("any"), max_actor_ckpt_to_keep=2)
    for trainer.global_steps in (1, 2, 3):
        trainer._save_checkpoint()

    for node in NODES:
        steps = {role: {path.parent.name[-1] for path in on(node, root).glob(f"*/{role}")} for role in groups("")}
        assert steps == {"actor": {"2", "3"}, "critic": {"1", "2", "3"}}


def test_a_trainer_on_another_node_gets_the_newest_place_in_the_data(root):
    guarded(root, groups("first"), step=1)._save_checkpoint()
    guarded(root, groups("second"), step=2)._save_checkpoint()
    for name in (resuming.LATEST_FILE, "global_step_2/data.pt", "global_step_2/verl_compat.json"):
        (root / name).rename(on("other", root / name))
    (root / resuming.LATEST_FILE).write_text("1")
    os.utime(root / resuming.LATEST_FILE, (0, 0))

    assert restarted(root) == root / "global_step_2"
    assert (root / resuming.LATEST_FILE).read_text() == "2"
    assert zipfile.Path(root / "global_step_2/data.pt", "place").read_text() == "second"


def test_a_job_that_saves_on_another_disk_is_noticed(root, monkeypatch):
    monkeypatch.setattr(output_folder, "WAIT_SECONDS", 0)
    with output_folder.locked(on("other", root)):
        monkeypatch.setattr(output_folder, "_PROCESS", "second")
        with pytest.raises(VerlCompatError, match="Another job"):
            restarted(root)

    assert restarted(root) is None


@pytest.mark.parametrize("by", ["workers", "trainer"])
def test_a_full_disk_is_named_and_costs_nothing(by, root):
    folder, roles = root / "global_step_2", groups("new", "too large")
    guarded(root, groups("old"))._save_checkpoint()
    saves = {
        "workers": lambda: of_groups.save(config_for(root), roles, folder, 2),
        "trainer": guarded(root, roles)._save_checkpoint,
    }

    with pytest.raises(VerlCompatError, match="global_step_2 could not be written: the disk is full"):
        saves[by]()

    assert sorted(os.listdir(folder)) == ["actor", "critic", "data.pt", "verl_compat.json"]
    assert (folder / "actor" / SHARD).read_text() == "old"
    assert weights_in(restarted(root)) == {"old"}


def test_a_subclass_that_does_not_save_changes_nothing(root):
    base = trainer_for(root, groups("old"))
    base._save_checkpoint()

    class OnlyTheBest(type(base)):
        def _save_checkpoint(self):
            pass

    saving.guard(trainer := OnlyTheBest(), nullcontext)
    for trainer.global_steps in (2, 3):
        trainer._save_checkpoint()

    assert sorted(os.listdir(root)) == ["global_step_2", resuming.LATEST_FILE]
    assert sorted(os.listdir(root / "global_step_2")) == ["actor", "critic", "data.pt"]
    assert weights_in(root / "global_step_2") == {"old"}
