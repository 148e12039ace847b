"""One of two jobs on a cluster: `neighbour_job.py FOLDER NAME MODE`.

Both sample at the same time. Then "first" ends, and "second" takes one more step once it has.
"""

import os
import sys
import time
from pathlib import Path

import verl_compat
from verl_compat.testing import tiny_job, tiny_prompts

NAMES = ("first", "second")
STEPS = {"first": 1, "second": 2}
SCORES = {"first": 1.0, "second": 2.0}


def main(folder, name, mode):
    import ray

    def wait_for(*files):
        while not all((folder / file).exists() for file in files):
            time.sleep(0.1)

    def before(step):
        (folder / f"{name}.ready").touch()
        wait_for(*(f"{each}.ready" for each in NAMES), *(["first.ended"] if step > 1 else []))

    def note(scores):
        with (folder / f"{name}.scores").open("a") as file:
            print(*set(scores.sum(-1).tolist()), file=file)

    class Neighbour(verl_compat.Trainer):
        def on_step_begin(self, step):
            before(step)

        def on_batch(self, step, batch):
            note(batch.batch["token_level_scores"])

    # With an address, Ray never starts a cluster of its own.
    ray.init(address=os.environ["RAY_ADDRESS"])
    (folder / name).mkdir(exist_ok=True)
    reward = folder / name / "reward.py"
    reward.write_text(f"def compute_score(*_, **__):\n    return {SCORES[name]}\n")
    settings = [f"trainer.total_training_steps={STEPS[name]}", f"custom_reward_function.path={reward}"]
    settings += ["trainer.save_freq=1", "trainer.default_local_dir=saved"]
    os.chdir(folder / name)
    config = tiny_job(folder / name, *settings, *(["trainer.use_v1=false"] if mode == "before_v1" else []))
    if mode != "own_loop":
        verl_compat.run(config, Neighbour, "colocated" if mode == "before_v1" else mode)
        return
    with verl_compat.Workers.create(config) as workers, verl_compat.Rollout.create(config, workers) as rollout:
        for step in range(1, STEPS[name] + 1):
            before(step)
            note(rollout.generate_sequences(tiny_prompts(config, 4)).batch["rm_scores"])
            rollout.sleep()
            workers.save(f"saved/global_step_{step}", step)
            workers.load(f"saved/global_step_{step}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
