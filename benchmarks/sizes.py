"""Four costs that show only at a real size, each beside verl's own way. Name the parts to run, or none for all."""

import argparse
import asyncio
import gc
import os
import random
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow.parquet

import verl_compat
from verl_compat.installed import choices, lookup, traits
from verl_compat.testing import cpu_cluster, tiny_job

BATCH, KEPT_SHARE = 512, 0.95
PROMPT, RESPONSE = 1024, 4096
# It notes each response, and gives all those to one prompt in twenty the same score.
REWARD = f"""
import random

def compute_score(extra_info, notes, **_):
    with open(notes, "a") as file:
        print(extra_info["index"], file=file)
    return random.random() if random.Random(extra_info["index"]).random() < {KEPT_SHARE} else 0.0
"""


@contextmanager
def measured(name, *pids):
    """Prints the time, and the most memory that this process, `pids` and their children gained, as PSS."""
    others = [psutil.Process(pid) for pid in pids]

    def memory():
        total = 0
        for process in [psutil.Process(), *others, *(child for each in others for child in each.children(True))]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total

    def cpu():
        return sum(sum(process.cpu_times()[:4]) for process in [psutil.Process(), *others])

    def watch():
        while not done.wait(0.1):
            samples.append(memory())
        own_cpu.append(time.thread_time())

    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    samples, own_cpu, done, watcher = [memory()], [], threading.Event(), threading.Thread(target=watch, daemon=True)
    started, cpu_before = time.perf_counter(), cpu()
    watcher.start()
    yield lambda: samples.append(memory())
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    used, gained = cpu() - cpu_before - own_cpu[0], (max(*samples, memory()) - samples[0]) / 2**20
    print(f"  {name:44} {seconds:6.2f} s  {used:6.2f} CPU s  {gained:6.0f} MiB more", flush=True)


def rows_of(count, words=50):
    """With the columns and the lengths of GSM8K."""
    text = " ".join(random.Random(0).choices(["apples", "costs", "each", "twelve", "how", "many", "left"], k=5000))

    def row(number):
        question, answer = (f"{number} {text[(start := number * step % 9000) : start + words * 6]}" for step in (7, 11))
        return {
            "prompt": [{"role": "user", "content": f"{question} Think."}],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": str(number)},
            "extra_info": {"index": number, "question": question, "answer": answer},
        }

    return [row(number) for number in range(count)]


def write(rows, file):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return str(file)


def groups(folder, _):
    """One step of a real job, with `algorithm.filter_groups`. `keep_group` takes the same way."""
    from verl_compat.trainer import launcher

    print(f"batch {BATCH}, {KEPT_SHARE:.0%} kept: at most {1.15 * BATCH / KEPT_SHARE:.0f} prompts are wanted")
    (folder / "reward.py").write_text(REWARD)
    sides = {"ours": verl_compat.run}
    if traits.V1_TRAINER:
        sides["verl's filter"] = lambda config: launcher.launch_own(config, launcher.default_runner(config))
    for name, run in sides.items():
        config = tiny_job(
            folder,
            f"data.train_files={write(rows_of(4 * BATCH, words=1), folder / 'groups.parquet')}",
            f"data.train_batch_size={BATCH}",
            "data.max_response_length=1",
            "actor_rollout_ref.rollout.n=2",
            "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256",
            f"custom_reward_function.path={folder}/reward.py",
            f"++custom_reward_function.reward_kwargs.notes={(notes := folder / f'notes{len(name)}')}",
            "++algorithm.filter_groups.enable=true",
            "++algorithm.filter_groups.metric=acc",
            "trainer.total_training_steps=1",
            # No update: only the sampling is of interest.
            "trainer.critic_warmup=2",
        )
        run(config)
        print(f"  {name:44} {len(notes.read_text().split()) // 2} prompts", flush=True)


class Reader:
    """Stands where the job's actor does, as far as the first batch."""

    def start(self, config, cache):
        import datasets

        datasets.disable_progress_bars()
        datasets.config.HF_DATASETS_CACHE = cache
        self.create, self.encoders = lookup.load_stable("create_rl_dataset"), choices.tokenizer_and_processor(config)
        return os.getpid()

    def read(self, config, given):
        from verl_compat.trainer import data

        if given is not None:
            data.provide(given, config)
            self.create = lookup.load_stable("create_rl_dataset")
        self.dataset = self.create(config.data.train_files, config.data, *self.encoders)
        if given is not None:
            self.create(config.data.val_files, config.data, *self.encoders)
        return len([self.dataset[row] for row in random.Random(0).sample(range(len(self.dataset)), BATCH)])


def dataset(folder, options):
    """From the call of `run`, with the user's own list or Dataset made before. verl starts with an empty cache."""
    import datasets
    import ray

    from verl_compat.trainer.data import Data

    datasets.disable_progress_bars()
    for most, filters in ((options.rows, False), (options.filtered_rows, True)):
        for count in (most // 10, most) if most else ():
            print(f"{count:,} rows, data.filter_overlong_prompts={filters}")
            file = write(rows := rows_of(count), folder / f"{count}.parquet")
            mapped = datasets.Dataset.from_parquet(file, cache_dir=str(folder / "driver")).shuffle(seed=0)
            sides = {"verl, parquet": None, "ours, shuffled Dataset": mapped, "ours, list": rows}
            for name, given in sides.items():
                config = tiny_job(folder, f"data.max_prompt_length={PROMPT}", f"data.filter_overlong_prompts={filters}")
                config.data.train_files = config.data.val_files = file if given is None else "<train_dataset>"
                reader = ray.remote(Reader).remote()
                with measured(name, ray.get(reader.start.remote(config, folder / "node"))):
                    data = None if given is None else Data(config, "colocated", train_dataset=given)
                    if data:
                        data.move_to_object_store()
                    ray.get(reader.read.remote(config, data))
                ray.kill(reader)
                del data


def on_batch(folder, options):
    """The v1 trainer's batch in a real TransferQueue, for a mixture of experts that replays its routing."""
    if not traits.V1_TRAINER:
        print("on_batch: this verl has no v1 trainer")
        return
    import transfer_queue

    from verl_compat.trainer.loops import v1_queue

    config = tiny_job(folder, f"data.max_prompt_length={PROMPT}", f"data.max_response_length={RESPONSE}")
    with v1_queue.running(config):
        for count in (options.responses // 10, options.responses):
            print(f"an empty on_batch, {count:,} responses of up to {PROMPT} + {RESPONSE} tokens")
            keys = queued(count)
            read_queue(keys, config.actor_rollout_ref.rollout)
            transfer_queue.kv_clear(keys.keys, "train")


def lengths_of(count, most):
    return [most, *random.Random(most).choices(range(1, most), k=count - 1)]


def queued(count):
    import torch
    import transfer_queue
    from verl.utils.tensordict_utils import get_tensordict

    def jagged(lengths, kind, *shape):
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        return torch.nested.nested_tensor_from_jagged(torch.ones(sum(lengths), *shape, dtype=kind), offsets)

    prompts, responses, rows = lengths_of(count, PROMPT), lengths_of(count, RESPONSE), rows_of(count)
    whole = [sum(pair) for pair in zip(prompts, responses, strict=True)]
    fields = {
        "prompts": jagged(prompts, torch.int64),
        **{name: jagged(responses, torch.int64) for name in ("responses", "response_mask", "loss_mask")},
        **{name: jagged(responses, torch.float32) for name in ("rm_scores", "old_log_probs", "entropy")},
        **{name: jagged(whole, torch.int64) for name in ("input_ids", "position_ids")},
        "log_probs": jagged(whole, torch.float32),
        "routed_experts": jagged(whole, torch.uint8, 12, 4),
        **{name: [row[name] for row in rows] for name in rows[0]},
        "uid": [str(number // 8) for number in range(count)],
        "num_turns": [2] * count,
        "extra_fields": [{"reward_extra_info": {"acc": 1.0}}] * count,
    }
    keys, tags = [f"{n // 8}_{n % 8}_0" for n in range(count)], [{"response_len": length} for length in responses]
    transfer_queue.kv_batch_put(keys, "train", get_tensordict(fields), tags)
    return transfer_queue.KVBatchMeta(partition_id="train", keys=keys, tags=tags)


def read_queue(keys, rollout):
    import torch
    import transfer_queue

    from verl_compat.trainer.loops import v1_batch

    per_token = ["response_mask", "rm_scores", "old_log_probs"]
    columns = ["prompt", "data_source", "reward_model", "extra_info", "uid", "num_turns", "extra_fields"]
    # verl has read these for the advantages.
    known = transfer_queue.kv_batch_get(keys.keys, "train", per_token).to_padded_tensor()
    known.update({name: known["rm_scores"].clone() for name in ("advantages", "returns")})

    def plainly(fields, look):
        stored = transfer_queue.kv_batch_get(keys.keys, "train", fields)
        batch = {name: stored[name].to_padded_tensor(0) for name in ("prompts", "responses", *per_token)}
        batch.update({name: stored.get(name).tolist() for name in columns})
        batch.update({name: known[name].clone() for name in ("advantages", "returns")})
        batch["input_ids"] = torch.cat([batch["prompts"], batch["responses"]], 1)
        batch["attention_mask"] = (batch["input_ids"] != 0).long()
        batch["position_ids"] = batch["attention_mask"].cumsum(1)
        look()

    with measured("only the fields shown, padded by torch") as look:
        plainly(["prompts", "responses", *per_token, *columns], look)
    with measured("ours") as look:
        v1_batch.Responses(rollout, 0).show(keys, known.copy(), lambda batch: look())
    with measured("every field, padded by torch") as look:
        plainly(None, look)


def tokens(folder, options):
    """The older trainer's `rollout.mode=sync`, without the servers' own time: the responses are ready."""
    if traits.LEGACY_WORKERS:
        print("tokens: this verl runs the older trainer by itself")
        return
    import torch
    from verl.utils.torch_functional import get_response_mask, pad_2d_list_to_length

    from verl_compat.legacy_api.servers import TokenRollout

    config = tiny_job(folder, f"data.max_prompt_length={PROMPT}", f"data.max_response_length={RESPONSE}")
    for count in (options.responses // 10, options.responses):
        print(f"token rollout, {count:,} responses of up to {PROMPT} + {RESPONSE} tokens")
        mask = (torch.arange(PROMPT, 0, -1) <= torch.tensor(lengths_of(count, PROMPT))[:, None]).long()
        ids, positions = mask * 1000, mask.cumsum(1)
        ready = [SimpleNamespace(token_ids=[1000] * n, log_probs=[-0.5] * n) for n in lengths_of(count, RESPONSE)]
        waiting = iter(ready)

        async def generate(*_, waiting=waiting, **__):
            return await asyncio.sleep(0, next(waiting))

        servers = SimpleNamespace(config=config, client=SimpleNamespace(generate=generate), sync_weights=id, sleep=int)
        rollout = TokenRollout(servers, config)
        prompts = verl_compat.DataProto.from_dict({"input_ids": ids, "attention_mask": mask, "position_ids": positions})
        with measured("verl's functions, as 0.6 calls them") as look:
            made = [[row[row.nonzero()[0][0] :].tolist() for row in ids]]
            responses = pad_2d_list_to_length([each.token_ids for each in ready], 0, RESPONSE)
            made.append(pad_2d_list_to_length([each.log_probs for each in ready], -1, RESPONSE))
            after = (responses, get_response_mask(responses, 2), positions[:, -1:] + torch.arange(1, RESPONSE + 1))
            made += [torch.cat(pair, 1) for pair in zip((ids, mask, positions), after, strict=True)]
            look()
        del made, responses, after
        with measured("ours"):
            made = rollout.generate_sequences(prompts)
        del made


def main():
    parts = {part.__name__: part for part in (tokens, on_batch, dataset, groups)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--filtered-rows", type=int, default=30_000, help="verl takes many minutes for a million")
    parser.add_argument("--responses", type=int, default=4096)
    options = parser.parse_args()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    print(f"verl {verl_compat.detect().version}")
    with tempfile.TemporaryDirectory() as folder, nullcontext() if options.parts == ["tokens"] else cpu_cluster():
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
