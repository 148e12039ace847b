"""A job for a test to send signals to: `stopped_job.py FOLDER MODE MOMENT`. It notes its progress as files."""

import contextlib
import sys
import time
from pathlib import Path

import verl_compat
from verl_compat.testing import tiny_job, tiny_prompts

FOLDER, MODE, MOMENT = Path(sys.argv[1]), *sys.argv[2:]
SLOW = "+actor_rollout_ref.rollout.engine_kwargs.cpu.token_delay=600"


class Noting(verl_compat.Trainer):
    @contextlib.contextmanager
    def gpu_lock(self):
        (FOLDER / "locked").touch()
        try:
            yield
        finally:
            (FOLDER / "locked").unlink()

    def on_sample_begin(self):
        if MOMENT == "rollout":
            (FOLDER / "ready").touch()

    def on_step_begin(self, step):
        if MOMENT == "save" and step == 2:
            group = self.native.actor_rollout_wg
            save = group.save_checkpoint

            def save_slowly(*args, **options):
                (FOLDER / "ready").touch()
                save(*args, **options)
                while not (FOLDER / "signalled").exists():
                    time.sleep(0.1)
                time.sleep(3)

            group.save_checkpoint = save_slowly

    def on_exception(self, point, exc):
        # Longer than Ray's crash handler leaves a process after SIGTERM.
        time.sleep(4)
        (FOLDER / "exception").write_text(type(exc).__name__)


def generate():
    config = tiny_job(FOLDER, SLOW)
    try:
        with verl_compat.init_agent_loop_manager(config) as rollout:
            (FOLDER / "ready").touch()
            rollout.generate_sequences(tiny_prompts(config, 4))
    finally:
        time.sleep(4)
        (FOLDER / "exception").write_text("closed")


if MODE == "own_loop":
    generate()
else:
    saving = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1", "trainer.total_training_steps=9"]
    verl_compat.run(tiny_job(FOLDER, *(saving if MOMENT == "save" else [SLOW])), Noting, MODE)
