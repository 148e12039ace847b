"""The hooks that a session calls, what they get, and when it holds the GPU lock."""

import asyncio
import contextlib

import pytest

from verl_compat import Trainer
from verl_compat.trainer.session import Session


@pytest.fixture
def events():
    return []


@pytest.fixture
def session(events):
    class Recording(Trainer):
        mode = "separate"

        @contextlib.contextmanager
        def gpu_lock(self):
            events.append("take")
            yield
            events.append("give")

    for hook in (name for name in vars(Trainer) if name.startswith("on_")):
        setattr(Recording, hook, lambda _, *given, hook=hook: events.append((hook, *given) if given else hook))
    return Session(Recording())


@pytest.mark.parametrize("mode", ["colocated", "separate"])
def test_one_step(session, events, mode):
    session.trainer.mode, own_gpus = mode, mode == "separate"

    with session.running():
        session.begin_init("verl's trainer")
        session.end_init()
        assert not (session.sync_due or session.sample_due)
        session.begin_training()
        assert session.sync_due
        session.begin_step(1, 1)
        session.begin_sample(own_gpus)
        session.end_sample()
        session.end_sample()
        with session.updating_weights():
            assert not session.sync_due
        with session.validating(own_gpus) as metrics:
            metrics["score"] = 1
        assert session.last_metrics == {}
        session.end_step({"loss": 2})
        session.begin_step(2, 1)
        pytest.fail("the loop went past its last step")

    while_waiting, between_steps = (["give", "take"], []) if own_gpus else ([], ["give", "take"])
    assert events == [
        *("take", "on_init_workers_begin", "on_init_workers_end", "on_train_begin"),
        *(*between_steps, ("on_step_begin", 1), "on_sample_begin", *while_waiting, "on_sample_end"),
        *("on_update_weights_begin", ("on_update_weights_end", True)),
        *("on_validate_begin", *while_waiting, ("on_validate_end", {"score": 1})),
        *(("on_step_end", 1, {"loss": 2}), "on_train_end", "give"),
    ]
    assert (session.trainer.native, session.last_metrics, session.step) == ("verl's trainer", {"loss": 2}, None)


def test_each_step_owes_a_sync(session):
    session.begin_step(1, 2)
    assert session.sync_due


def test_a_run_that_only_validates_returns_those_metrics_as_plain_numbers(session):
    class Scalar:
        ndim = 0

        def item(self):
            return 0.5

    with session.validating(on_own_gpus=False) as metrics:
        metrics.update(score=Scalar(), count=2)

    assert session.last_metrics == {"score": 0.5, "count": 2}


def test_only_a_trainer_with_its_own_hook_can_veto_saves(session):
    assert (session.can_veto_saves, Session(Trainer()).can_veto_saves) == (True, False)


def test_a_hook_can_run_an_event_loop_of_its_own_inside_verl(session, events):
    session.trainer.on_train_begin = lambda: events.append(asyncio.run(asyncio.sleep(0, "ran")))

    async def verl_loop():
        loop = asyncio.get_running_loop()
        session.begin_training()
        return asyncio.get_running_loop() is loop

    assert asyncio.run(verl_loop()) and events == ["ran"]
