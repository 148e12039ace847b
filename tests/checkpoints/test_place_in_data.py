"""The place in the data, between the loaders that the releases build. No Ray is started."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning

pytestmark = [
    pytest.mark.verl,
    pytest.mark.sampled("0.6.1", "0.9.1"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

SIZE, BATCH = 22, 4
PER_EPOCH = SIZE // BATCH
#: verl 0.6 shuffles with torch's sampler, and later releases with torchdata's.
SHUFFLES = ["torch", "torchdata"]
JOBS = []


@pytest.fixture(autouse=True)
def workers_end():
    """The garbage collector would take five seconds for each worker of a loader."""
    yield
    while JOBS:
        job = JOBS.pop()
        job.batches.close()
        job.train_dataloader.load_state_dict({})


class Job:
    """A loader, with the few lines in which verl's trainers save and load it."""

    def __init__(self, folder, shuffle, *, workers=0, rows=range(SIZE), batch=BATCH, seed=7):
        import torch
        from torchdata.stateful_dataloader import StatefulDataLoader, sampler as stateful

        kinds = {"torch": torch.utils.data.RandomSampler, "torchdata": stateful.RandomSampler}
        if shuffle in kinds:
            sampler = kinds[shuffle](rows, generator=torch.Generator().manual_seed(seed))
        else:
            sampler = shuffle or torch.utils.data.SequentialSampler(rows)
        self.train_dataloader = StatefulDataLoader(rows, batch, sampler=sampler, num_workers=workers, drop_last=True)
        self.folder, self.global_steps = Path(folder), 0
        trainer = {"resume_mode": "auto", "default_local_dir": str(folder)}
        self.config = OmegaConf.create({"trainer": trainer, "data": {"prompt_key": "prompt"}})
        self.batches = (batch.tolist() for _ in itertools.count() for batch in self.train_dataloader)
        JOBS.append(self)

    def start(self, *, loads_data=True):
        import torch

        from verl_compat.checkpoints import place_in_data

        def load():
            if (latest := self.folder / "latest_checkpointed_iteration.txt").exists():
                self.global_steps = int(latest.read_text())
                if loads_data:
                    self.train_dataloader.load_state_dict(torch.load(self.file, weights_only=False))

        place_in_data.check_before_workers(self)
        place_in_data.resume(self, load, counts_epochs=True)
        return self

    @property
    def file(self):
        return self.folder / f"global_step_{self.global_steps}/data.pt"

    def draw(self, batches):
        return [row for batch in itertools.islice(self.batches, batches) for row in batch]

    def save(self, step):
        import torch

        self.global_steps = step
        self.file.parent.mkdir(exist_ok=True)
        torch.save(self.train_dataloader.state_dict(), self.file)
        (self.folder / "latest_checkpointed_iteration.txt").write_text(str(step))


@pytest.mark.parametrize(("before", "after"), [*itertools.product(SHUFFLES, SHUFFLES), (None, None)])
@pytest.mark.parametrize("workers", [(0, 0), (2, 0), (0, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("by_verl_alone", [False, True])
def test_the_epoch_goes_on_in_its_order(before, after, workers, by_verl_alone, tmp_path):
    first = Job(tmp_path, before, workers=workers[0])
    if not by_verl_alone:
        first.start()
    first.draw(PER_EPOCH + 2)
    first.save(PER_EPOCH + 2)

    assert Job(tmp_path, after, workers=workers[1]).start().draw(PER_EPOCH - 2) == first.draw(PER_EPOCH - 2)


@pytest.mark.parametrize(("before", "after"), list(itertools.product(SHUFFLES, SHUFFLES)))
def test_neither_the_step_nor_the_seed_gives_the_place(before, after, tmp_path):
    first = Job(tmp_path, before).start()
    first.draw(2 * PER_EPOCH + 1)
    first.save(PER_EPOCH)
    # From 0.8.0 verl does not load the loader at such a step.
    second = Job(tmp_path, after, seed=8).start(loads_data=False)
    rows = second.draw(1)
    second.save(PER_EPOCH + 1)

    assert rows + Job(tmp_path, before, seed=9).start().draw(2) == first.draw(3)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_epochs_after_a_finished_one_are_those_of_an_unbroken_run(shuffle, workers, tmp_path):
    first = Job(tmp_path, shuffle, workers=workers).start()
    first.draw(PER_EPOCH)
    first.save(PER_EPOCH)
    loader = Job(tmp_path, shuffle, workers=workers).start(loads_data=False).train_dataloader

    assert [row for _ in range(2) for batch in loader for row in batch.tolist()] == first.draw(2 * PER_EPOCH)


def test_another_batch_size_keeps_the_row(tmp_path):
    first = Job(tmp_path, "torch", batch=1).start()
    first.draw(6)
    first.save(6)

    assert Job(tmp_path, "torchdata").start().draw(4) == first.draw(16)


class Counting:
    """A user's sampler with a state of its own."""

    next = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        while True:
            self.next += 3
            yield self.next % SIZE

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_of_the_users_keeps_its_state(workers, tmp_path):
    first = Job(tmp_path, Counting()).start()
    first.draw(2)
    first.save(2)

    assert Job(tmp_path, Counting(), workers=workers).start().draw(2) == first.draw(2)


@pytest.mark.parametrize(
    ("before", "after", "size", "message"),
    [
        ("torch", "torch", 30, "had 22 rows then, and has 30 now"),
        ("torchdata", None, SIZE, "was shuffled then"),
        (None, "torch", SIZE, "is shuffled now"),
    ],
)
def test_other_data_is_refused_within_an_epoch_and_starts_anew_after_one(before, after, size, message, tmp_path):
    first = Job(tmp_path, before).start()
    first.draw(2)
    first.save(2)
    with pytest.raises(ConfigError, match=message):
        Job(tmp_path, after, rows=range(size)).start()

    first.draw(PER_EPOCH - 2)
    first.save(PER_EPOCH)
    with pytest.warns(VerlCompatWarning, match=message):
        second = Job(tmp_path, after, rows=range(size)).start()
    assert second.draw(3) == Job(tmp_path, after, rows=range(size)).draw(3)


def test_other_prompts_in_as_many_rows_are_refused_until_the_data_is_restarted(tmp_path):
    import datasets

    class Rows(list):
        def __init__(self, word):
            super().__init__(range(SIZE))
            self.dataframe = datasets.Dataset.from_list([{"prompt": f"{word} {row}"} for row in self])

    first = Job(tmp_path, None, rows=Rows("add")).start()
    first.draw(1)
    first.save(1)

    with pytest.raises(ConfigError, match=r"other prompts.*touch .*restart_data"):
        Job(tmp_path, None, rows=Rows("spell")).start()

    first.file.with_name("restart_data").touch()
    second = Job(tmp_path, None, rows=Rows("spell")).start()
    assert (second.global_steps, second.draw(1)) == (1, [0, 1, 2, 3])


def test_a_fully_async_checkpoint_gives_its_step_and_not_its_syncs(tmp_path):
    first = Job(tmp_path, None).start()
    first.draw(4)
    first.save(2)
    first.file.with_name("training_step.txt").write_text("4")

    assert Job(tmp_path, None).start().global_steps == 4


def test_prompts_that_finish_out_of_order_are_trained_on_once():
    from verl_compat.checkpoints.loader_state import NOTES, Untrained

    def run(state, finishing, taken):
        book = Untrained(state)
        rows = range(state["row"], 10)
        drawn = [row for row in rows if book.admit(row, {"row": row, NOTES: {}})]
        for position in finishing:
            book.queue(drawn[position])
        book.take(taken)
        return SimpleNamespace(rows=[drawn[p] for p in finishing[:taken]], state=book.state({"row": 10, NOTES: {}}))

    first = run({"row": 0}, finishing=[0, 3, 5, 1], taken=3)
    second = run(first.state, finishing=[0, 4], taken=2)
    third = run(second.state, finishing=[0, 1, 2, 3, 4], taken=5)

    assert sorted(first.rows + second.rows + third.rows) == list(range(10))
    assert third.state["row"] == 10
