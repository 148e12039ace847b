"""What `evaluate` adds to one call of verl's agent loop manager, on the same servers and the same greedy responses.

Two runs may differ by more than it adds, so this also times its own work alone: reading rows and decoding responses.
"""

import argparse
import os
import statistics
import tempfile
import time

import number_type

import verl_compat
from verl_compat.installed import choices
from verl_compat.testing import cpu_cluster, tiny_job
from verl_compat.trainer import data, evaluation


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a name on the Hub; by default the tiny model, the worst case")
    parser.add_argument("--rollout", choices=["cpu", "vllm"], default="cpu")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    task = {"data_source": "stories", "reward_model": {"ground_truth": ""}}
    rows = [{"prompt": [{"role": "user", "content": f"Tell a story of {n} cats."}], **task} for n in range(args.rows)]

    with tempfile.TemporaryDirectory() as folder, cpu_cluster(gpus=1):
        settings = f"data.max_response_length={args.tokens}", *number_type.fastest()
        config = tiny_job(folder, *settings, rollout=args.rollout, model=args.model)
        checked = data.Rows("dataset", rows, config, needs_answers=True)
        source = data.as_verl(checked, config.data, *choices.tokenizer_and_processor(config))
        places = list(range(args.rows))
        with verl_compat.Rollout.create(config) as rollout:
            responses = rollout.generate_sequences(evaluation._prompts(source, places))
            sides = {
                "verl": lambda: timed(rollout.native.generate_sequences, evaluation._prompts(source, places)),
                "evaluate": lambda: timed(evaluation.score, rollout, source, 1),
            }
            seconds = {name: [] for name in sides}
            for turn in range(args.rounds):
                # Alternate who goes first, so that a machine that drifts favours neither.
                for name in sorted(sides, reverse=turn % 2 == 0):
                    seconds[name].append(sides[name]())
        alone = timed(evaluation._prompts, source, places) + timed(list, evaluation._rows_of(responses, places, source))

    stock, own = (statistics.median(each) for each in seconds.values())
    print(f"verl {verl_compat.detect().version}, {args.rollout}, {args.model or 'tiny model'}, {args.rows} responses")
    for name, each in seconds.items():
        print(f"{name:9} {statistics.median(each):.2f} s, from {min(each):.2f} to {max(each):.2f}")
    print(f"evaluate adds {own / stock - 1:+.1%}; its own work alone is {alone * 1e3:.0f} ms, {alone / stock:.2%}")


if __name__ == "__main__":
    main()
