"""Every way out of a run, without verl: the error arrives, on_exception sees it once, the lock goes back."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from verl_compat import Trainer
from verl_compat.trainer.session import Session

HOOKS = [name for name in vars(Trainer) if name.startswith("on_") and name != "on_exception"]


class Locking(Trainer):
    mode = "separate"

    def __init__(self, failing_entry=None, failing_exit=None):
        self.turns, self.held, self.seen = 0, False, []
        self.failing_entry, self.failing_exit = failing_entry, failing_exit

    @contextlib.contextmanager
    def gpu_lock(self):
        self.turns += 1
        if self.turns == self.failing_entry:
            raise OSError("no lock")
        self.held = True
        # A lock that swallows errors must not be able to hide one.
        with contextlib.suppress(BaseException):
            yield
        self.held = False
        if self.turns == self.failing_exit:
            raise OSError("not given back")

    def on_exception(self, point, exc):
        self.seen.append((point, exc))


def one_step(trainer):
    session = Session(trainer)
    session.algorithm = SimpleNamespace(advantage=None, has_tools=False, data=SimpleNamespace(curriculum=None))
    with session.running():
        session.begin_init(native=None)
        session.end_init()
        session.begin_training()
        session.begin_step(1, 1)
        session.begin_sample(on_own_gpus=True)
        session.end_sample()
        session.learn_from(batch=None)
        with session.updating_weights():
            pass
        with session.validating(on_own_gpus=True):
            pass
        saves = session.may_save(True)
        session.end_step({})
    return saves


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failing_hook(hook, kind, is_async):
    trainer, error = Locking(), kind()

    def fail(*_):
        assert trainer.held
        raise error

    async def fail_later(*_):
        fail()

    setattr(trainer, hook, fail_later if is_async else fail)
    with pytest.raises(kind) as caught:
        one_step(trainer)

    assert caught.value is error
    assert trainer.seen == [("init_workers" if "init" in hook else "fit", error)]
    assert not trainer.held


@pytest.mark.parametrize("turn", [1, 2, 3])
@pytest.mark.parametrize("side", ["failing_entry", "failing_exit"])
def test_a_failing_lock_ends_the_run(side, turn):
    trainer = Locking(**{side: turn})

    with pytest.raises(OSError) as caught:
        one_step(trainer)

    assert [error for _, error in trainer.seen] == [caught.value]
    assert (trainer.turns, trainer.held) == (turn, False)


def test_later_failures_do_not_hide_the_first(caplog):
    class Unlucky(Locking):
        def on_train_begin(self):
            raise ValueError("first")

        def on_exception(self, point, exc):
            raise RuntimeError("second")

    with pytest.raises(ValueError, match="first"):
        one_step(Unlucky(failing_exit=1))

    assert [str(record.exc_info[1]) for record in caplog.records] == ["second", "not given back"]


@pytest.mark.parametrize(("answer", "saves"), [(None, True), (True, True), (False, False)])
def test_false_vetoes_a_save(answer, saves):
    trainer = Locking()
    trainer.on_save_checkpoint = lambda force: answer

    assert one_step(trainer) is saves


@pytest.mark.parametrize(
    ("hook", "logged"),
    [
        ("on_step_begin", [{"verl": 1, "val": 2, "mine": 3}]),
        ("on_step_end", [{"verl": 1}, {"val": 2, "mine": 3}]),
    ],
)
def test_logging_and_stopping_from_a_hook(hook, logged):
    trainer, lines = Locking(), []
    setattr(trainer, hook, lambda *_: (trainer.log({"mine": 3}), trainer.stop()))
    session = Session(trainer)

    with session.running():
        for step in (1, 2):
            session.begin_step(step, 9)
            session.log_and_end_step({"verl": step}, lines.append, finish=lambda: {"val": 2})

    assert lines == logged
    assert session.last_metrics == {"verl": 1, "val": 2, "mine": 3}


def test_only_numbers_are_logged():
    with pytest.raises(TypeError, match="'mine': \\[1, 2\\]"):
        Trainer().log({"mine": [1, 2]})
