"""A trainer that writes down every hook, and every turn on its lock, for the test to read."""

import asyncio
import contextlib
import json
import threading
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import verl_compat


class Recorder(verl_compat.Trainer):
    """Vetoes every checkpoint but the last. Some hooks are async, and one starts a loop of its own."""

    def __init__(self):
        self.file = Path(self.config.trainer.default_local_dir).with_name("events.jsonl")
        self.locked = False

    def note(self, *event):
        with self.file.open("a") as stream:
            print(json.dumps(event), file=stream)

    @contextlib.contextmanager
    def gpu_lock(self):
        assert not self.locked
        assert threading.current_thread() is threading.main_thread()
        self.locked = True
        self.note("lock")
        try:
            yield
        finally:
            self.locked = False
            self.note("unlock")

    def on_init_workers_begin(self):
        from verl.single_controller.ray import RayWorkerGroup

        execute = RayWorkerGroup._execute_remote_single_worker

        def only_when_locked(group, worker, method, /, *args, **kwargs):
            assert self.locked, f"{method} reached a worker outside the lock"
            return execute(group, worker, method, *args, **kwargs)

        RayWorkerGroup._execute_remote_single_worker = only_when_locked
        self.note("init_workers_begin")

    async def on_init_workers_end(self):
        self.loop = asyncio.get_running_loop()
        self.note("init_workers_end")

    def on_train_begin(self):
        asyncio.run(asyncio.sleep(0))
        self.note("train_begin")

    def on_step_begin(self, step):
        self.note("step_begin", step)

    def on_sample_begin(self):
        self.note("sample_begin")

    def on_sample_end(self):
        self.note("sample_end")

    def on_update_weights_begin(self):
        self.note("update_weights_begin")

    def on_update_weights_end(self, synced):
        self.note("update_weights_end", synced)

    def on_validate_begin(self):
        self.note("validate_begin")

    def on_validate_end(self, metrics):
        self.note("validate_end", any(key.startswith("val-core/") for key in metrics))

    async def on_save_checkpoint(self, force):
        assert asyncio.get_running_loop() is self.loop
        self.note("save_checkpoint", force)
        return force

    def on_step_end(self, step, metrics):
        self.note("step_end", step)
        self.note("metrics", metrics)

    def on_train_end(self):
        self.note("train_end")

    def on_exception(self, point, exc):
        self.note("exception", point, type(exc).__name__)


class Events:
    def __init__(self, file):
        self.file = file

    def take(self):
        """The hooks and the steps' metrics since the last call."""
        events = [tuple(json.loads(line)) for line in self.file.read_text().splitlines()]
        self.file.unlink()
        return [e for e in events if e[0] != "metrics"], [e[1] for e in events if e[0] == "metrics"]


@pytest.fixture
def recorder():
    return Recorder


@pytest.fixture
def events(tmp_path):
    return Events(tmp_path / "events.jsonl")


@pytest.fixture
def changed():
    """A copy of a config with some keys set."""

    def change(config, **values):
        config = config.copy()
        for key, value in values.items():
            OmegaConf.update(config, key.replace("__", "."), value, force_add=True)
        return config

    return change
