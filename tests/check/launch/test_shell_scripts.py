"""Entry points and overrides in shell scripts: what is found, and what `fix` makes of it."""

import os
import re
import subprocess

import pytest

MAIN = "python3 -m verl.trainer.main_ppo"
OLD, NEW = "critic.model.fsdp_config.param_offload", "critic.fsdp.param_offload"
R = "actor_rollout_ref.rollout"
TOOLS = f"{R}.multi_turn.enable=True {R}.multi_turn.tool_config_path=t.yaml"
MOVED = "moved-key", "0.8.0 to 0.9.1"


@pytest.mark.parametrize(
    ("overrides", "rule", "releases"),
    [
        (f"{OLD}=True", *MOVED),
        (f"{NEW}=$OFFLOAD", "moved-key", "0.6.0 to 0.7.1"),
        ("actor_rollout_ref.actor.grad_clip=0.3", "inert-key", "0.8.0 to 0.9.1"),
        ("actor_rollout_ref.rollout.mode=sync", "invalid-value", "0.7.0 to 0.9.1"),
        ("actor_rollout_ref.rollout.mode=${MODE:-sync}", "invalid-value", "0.7.0 to 0.9.1"),
        ("actor_rollout_ref.rollout.n=many", "invalid-value", "0.6.0 to 0.9.1"),
        ("trainer.use_legacy_worker_impl=enable", "removed-key", "0.8.0 to 0.9.1"),
        ("custom_reward_function.path=r.py", "inert-key", "0.7.1 to 0.9.1"),
        ("actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm", "changed-meaning", "0.7.1 to 0.9.1"),
        ("+verl_compat.like=0.8", "inert-key", "0.6.0 to 0.9.1"),
        ("++algorithm.filter_groups.enable=True", "inert-key", "0.6.0 to 0.8.0"),
        ("++algorithm.filter_groups.enable=False", "inert-key", None),
        (f"{R}.name=vllm {R}.enable_chunked_prefill=False", "changed-meaning", "0.7.0 to 0.9.0"),
        (f"{R}.name=sglang {TOOLS}", "changed-meaning", "0.7.0 to 0.9.1"),
        (f"{R}.name=sglang {TOOLS} {R}.agent.default_agent_loop=tool_agent", "changed-meaning", None),
        ("data.truncation=right", "inert-key", "0.7.0 to 0.9.1"),
        ("+data.seed=1", "override-prefix", None),
        ("data.seed=1", "override-prefix", "0.6.0"),
        ("+trainer.val_before_train=False", "override-prefix", "0.6.0 to 0.9.1"),
        ("trainer.total_epoch=1", "override-prefix", "0.6.0 to 0.9.1"),
        (f"'+mine.offload=${{{OLD}}}'", *MOVED),
    ],
)
def test_reports(project, overrides, rule, releases):
    # Hydra lets a plus fill a key whose default is null.
    assert project.check("a.sh", f"{MAIN} {overrides}") == ([(1, rule, releases)] if releases else [])


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("trainer.total_epoch=1", "Did you mean trainer.total_epochs?"),
        ("+verl_compat.lik=0.6.1", "Did you mean verl_compat.like?"),
        ("+verl_compat.like=0.5", "Set it to stable, installed or one of 0.6.0, 0.6.1"),
        ("algorithm.rollout_correction.rollout_rs=token_k1", "is token_k1, which verl 0.7.0 calls token."),
    ],
)
def test_the_advice_says_what_to_write(project, override, advice):
    project.write("a.sh", f"{MAIN} {override}")
    assert any(advice in finding["message"] for finding in project.findings())


def test_rows_that_name_their_loop_need_no_default(project):
    project.write("prepare.py", "row = {'agent_name': 'tool_agent'}")
    assert project.check("a.sh", f"{MAIN} {R}.name=sglang {TOOLS}") == []


def test_main_ppo_carries_the_old_reward_keys_over_until_0_9(project):
    script = f"{MAIN} \\\n custom_reward_function.path=r.py \\\n custom_reward_function.name=score"
    assert project.check("a.sh", script) == [(2, "inert-key", "0.9.0 to 0.9.1"), (3, "inert-key", "0.9.0 to 0.9.1")]


def test_an_entry_point_that_is_gone(project):
    script = "torchrun --standalone \\\n -m verl.trainer.fsdp_sft_trainer data.micro_batch_size=4 optim.lr=1"
    assert project.check("a.sh", script) == [(2, "missing-entry-point", "0.7.1 to 0.9.1")]


@pytest.mark.parametrize(
    "script",
    [
        f'{MAIN} data.train_batch_size=$((8 * 2)) trainer.logger=\'["console","wandb"]\' "$@"',
        f"{MAIN} +trainer.mine=1 +mine.agent.name=a mine.agent.name=b ++trainer.nnodes=1 hydra.run.dir=.",
        f"{MAIN} --config-name ppo_megatron_trainer actor_rollout_ref.actor.megatron.param_offload=True",
        f"{MAIN} actor_rollout_ref.rollout.multi_stage_wake_up=True",
        "python -m other.tool trainer.use_v1=true  # no verl",
        f"# {MAIN} {OLD}=True\n{MAIN} data.shuffle=False # {OLD}=True",
        f'echo {MAIN} {OLD}=True\necho "{MAIN} {OLD}=True"',
        f"cat <<'END'\nit's {MAIN} {OLD}=True\nEND\n{MAIN}",
        f"verl-compat run -m verl.trainer.main_ppo {OLD}=True",
        f"# verl-compat: ignore[moved-key]\n{MAIN} \\\n {OLD}=True",
    ],
)
def test_is_silent(project, script):
    assert project.check("a.sh", script) == []


SHAPES = [
    f"{MAIN} KEY=True",
    f'{MAIN} \\\n    data.shuffle=False \\\n    KEY=${{OFFLOAD:-True}} \\\n    "$@" 2>&1 | tee log # it\'s done\n',
    f'{MAIN} \\\r\n  "KEY=$OFFLOAD"\r\n',
    f'{MAIN} \'KEY=True\' data.train_files="$(ls "$HOME/a b" | head -1)"',
    f'CRITIC=(\n    # the critic\'s own\n    KEY=True  # why\n)\nCRITIC+=(data.shuffle=False)\n{MAIN} "${{CRITIC[@]}}"',
    f'export CRITIC="\n  KEY=True \\\n  data.shuffle=False"\n{MAIN} $CRITIC',
    f'if [ $# -gt 0 ]; then EXTRA="KEY=True"; fi\n{MAIN} $EXTRA',
    f"ray job submit --runtime-env=env.yaml -- {MAIN} KEY=True",
    f'srun bash -c "cd work && {MAIN} KEY=True"',
    f'A=(KEY=True)\npython prepare.py --out data\n{MAIN} "${{A[@]}}"',
    f"\ufeff{MAIN} KEY=True # caf\udce9\n",
    '"$PYTHON" -um verl.trainer.main_ppo "KEY"=True',
    f"A[0]=KEY=True; (( B = 1 << 2 )); C=$'it\\'s'\nsrun -c 8 -m block {MAIN} ${{A[@]}}",
    f'python prepare.py\ntrain() {{\n  {MAIN} "$@"\n}}\ntrain KEY=True',
    f'train() {{\n  {MAIN} KEY=True "$@"\n}}',
    f"sbatch <<END\n#SBATCH -N 1\n{MAIN} \\\n KEY=True\nEND\n",
    f'sbatch --wrap="{MAIN} KEY=True"',
    f"read -r -d '' A <<END\nKEY=True\nEND\n{MAIN} $A",
    f"for lr in 1 2; do for n in 3 4; do {MAIN} critic.optim.lr=$lr trainer.nnodes=$n KEY=True; done; done",
    f"case $1 in\n a) A=();;\n b) if [ -f x ]; then :; elif [ -f y ]; then A=(KEY=True); fi;;\nesac\n{MAIN} ${{A[@]}}",
    f"case $D in a) ;; *) exit 1;; esac\nif [ -z $M ]; then exit 1; fi\n[ -f x ] || exit 2\n{MAIN} KEY=True",
    "python -m torch.distributed.run --nproc 2 verl/trainer/main_ppo.py KEY=True # größe",
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_moved_key_is_found_and_nothing_else_is_rewritten(project, shape):
    old, new = (shape.replace("KEY", key).encode(errors="surrogateescape") for key in (OLD, NEW))
    assert project.check("a.sh", old) == [(shape.partition("KEY")[0].count("\n") + 1, *MOVED)]
    assert project.fixed("a.sh", old) == old
    assert project.fixed("a.sh", old, "--to", "0.9.1") == new
    assert project.fixed("a.sh", new, "--to", "0.6.1") == old


def test_a_script_that_chooses_its_backend_keeps_the_keys_of_both(project):
    script = (
        f'if [ "$BACKEND" = fsdp ]; then A=({OLD}=True); else A=(critic.megatron.param_offload=True); fi\n'
        "case $BACKEND in fsdp) NAME=ppo_trainer;; *) NAME=ppo_megatron_trainer;; esac\n"
        "[[ $BACKEND != fsdp ]] && A+=(critic.optim.clip_grad=0.3)\n"
        f'{MAIN} --config-name=$NAME "${{A[@]}}"'
    )
    assert project.check("a.sh", script) == [(1, *MOVED)]
    assert project.fixed("a.sh", script, "--to", "0.6.1") == script
    assert project.fixed("a.sh", script, "--to", "0.9.1") == script.replace(OLD, NEW)


def test_a_config_of_the_project_adds_its_keys_to_the_one_that_it_extends(project):
    project.write("conf/mine.yaml", "defaults:\n  - ppo_trainer\n  - _self_\ndata:\n  seed: 1\ntrainer:\n  mine: 0")
    script = f"{MAIN} -cd conf -cn mine data.seed=2 trainer.mine=1 \\\n +trainer.val_before_train=False"
    assert project.check("a.sh", script) == [(2, "override-prefix", "0.6.0 to 0.9.1")]


def test_a_word_that_two_jobs_share_changes_only_if_both_want_it(project):
    script = f"BOTH=(++{OLD}=True)\npython -m verl.trainer.main_eval ${{BOTH[@]}} $@\n{MAIN} ${{BOTH[@]}} {OLD}=True"
    assert project.check("a.sh", script) == [(1, *MOVED), (3, *MOVED)]
    assert project.fixed("a.sh", script, "--to", "0.9.1") == script.replace(f" {OLD}", f" {NEW}")


def test_words_are_followed_into_the_scripts_that_one_takes_in_or_starts(project):
    project.write("lib/common.sh", f"OFFLOAD=({OLD}=True)")
    project.write("base.sh", f'{MAIN} data.seed=1 "$@"')
    project.write("a.sh", f'source "$(dirname "$0")/lib/common.sh"\n{MAIN} "${{OFFLOAD[@]}}"')
    project.write("b.sh", f"set -e\nbash base.sh {OLD}=True")
    found = [(row["path"], row["line"], row["subject"]) for row in project.findings()]
    assert found == [("a.sh", 1, OLD), ("b.sh", 2, OLD), ("base.sh", 1, "data.seed")]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (f"{MAIN} $(cat arguments.txt)", "an argument is known only when it runs"),
        (f"{MAIN} $FROM_OUTSIDE", "an argument is known only when it runs"),
        (f"{MAIN} actor_rollout_ref.$ROLE.strategy=fsdp", "an argument is known only when it runs"),
        (f"{MAIN} --config-name $NAME", "the name of its config is known only when it runs"),
        (f"{MAIN} --config-name mine trainer.mine=1", "Hydra would not find mine"),
        ("python -m $MODULE actor_rollout_ref.rollout.n=4", "is not in the project"),
        ("python -m mine.train actor_rollout_ref.rollout.n=4 trainer.mine=1", "mine.train is not in the project"),
        ("mine train actor_rollout_ref.rollout.n=4", "it starts no Python program"),
        (f"A=(actor_rollout_ref.rollout.n=4); N=A; echo {MAIN} > /dev/null ${{!N}}", "reaches no job"),
        (f"{MAIN} 'actor_rollout_ref.rollout.n=4", "could not be followed"),
    ],
)
def test_what_cannot_be_followed_is_never_called_supported(project, script, reason):
    project.write("a.sh", script)
    result = project.run("check")
    assert result.exit_code == 1
    assert "warning[unchecked]" in result.stdout and reason in result.stdout
    assert re.match(r"No errors on verl 0.6.0 to 0.9.1, but \d places? could not be", result.stdout.splitlines()[-1])


def test_the_overrides_of_a_program_that_is_not_seen_are_judged_and_left(project):
    script = f"PY=python3\n$PY train.py {OLD}=True"
    assert project.check("a.sh", script) == [(2, "unchecked", ""), (2, *MOVED)]
    assert project.fixed("a.sh", script, "--to", "0.9.1") == script


@pytest.mark.parametrize(
    "script",
    [
        "A=xx\n" + "A=$A$A\n" * 60 + f"{MAIN} data.train_files=$A",
        "A=(1 2)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60 + f"{MAIN} data.shuffle=False",
        "f() { f; f; f; f; f; f; f; f; }; f\n" + MAIN,
        "for a in 1 2 3 4 5 6 7 8; do " * 12 + MAIN + "; done" * 12,
    ],
    ids=["text", "array", "calls", "loops"],
)
def test_a_script_that_swells_still_ends(project, script):
    assert {rule for _, rule, _ in project.check("a.sh", script)} <= {"unchecked"}


@pytest.mark.parametrize(
    ("target", "old", "new"),
    [
        (None, "data.seed=1 +trainer.val_before_train=False", "++data.seed=1 ++trainer.val_before_train=False"),
        ("0.6.0", "data.seed=$SEED", "+data.seed=$SEED"),
        ("0.9.1", "+trainer.val_before_train=False", "trainer.val_before_train=False"),
        (
            "0.9.1",
            f"~{OLD} ++actor_rollout_ref.actor.grad_clip=$C",
            f"~{NEW} ++actor_rollout_ref.actor.optim.clip_grad=$C",
        ),
        ("0.8.0", 'custom_reward_function.path="$R"', 'reward.custom_reward_function.path="$R"'),
        (
            "0.9.1",
            "critic.checkpoint.contents='[model]'",
            "critic.checkpoint.save_contents='[model]' critic.checkpoint.load_contents='[model]'",
        ),
        ("0.9.1", "actor_rollout_ref.rollout.load_format=dummy_dtensor", "actor_rollout_ref.rollout.load_format=dummy"),
        ("0.9.1", "a.b=1 \\\n  trainer.use_legacy_worker_impl=disable \\\n  c.d=1", "a.b=1 \\\n  c.d=1"),
        ("0.9.1", "a.b=1 \\\n  trainer.use_legacy_worker_impl=disable\nls", "a.b=1\nls"),
        (
            "0.9.1",
            "algorithm.rollout_is=True algorithm.rollout_is_level=sequence algorithm.rollout_is_threshold=3.0",
            "algorithm.rollout_correction.rollout_is=sequence algorithm.rollout_correction.rollout_is_threshold=3.0",
        ),
    ],
)
def test_rewrites(project, target, old, new):
    assert project.fixed("a.sh", f"{MAIN} {old}", *(["--to", target] if target else [])) == f"{MAIN} {new}"


@pytest.mark.parametrize(
    "script",
    [
        f"{MAIN} actor_rollout_ref.rollout.mode=sync",
        f"{MAIN} trainer.use_legacy_worker_impl=enable",
        f"{MAIN} trainer.use_legacy_worker_impl=${{IMPL:-disable}}",
        f"{MAIN} trainer.total_epoch=1",
        f"{MAIN} critic.megatron.param_offload=True",
        f"{MAIN} {OLD}=True {NEW}=False",
        f"FORMAT=dummy_dtensor\n{MAIN} actor_rollout_ref.rollout.load_format=$FORMAT",
        f"LEVEL=token\n{MAIN} algorithm.rollout_is=True algorithm.rollout_is_level=$LEVEL "
        "algorithm.rollout_is_threshold=2",
        f'ONE="trainer.use_legacy_worker_impl=disable"\n{MAIN} "$ONE"',
    ],
)
def test_what_is_not_certain_is_left_and_listed(project, script):
    assert project.fixed("a.sh", script, "--to", "0.9.1") == script
    result = project.run("fix", "--to", "0.9.1")
    assert result.exit_code == 1
    assert "a.sh:" in result.stdout


def test_bash_gives_the_rewritten_script_the_translated_arguments(project):
    script = f"""
        OFFLOAD=True
        ARGS=(
            trainer.use_legacy_worker_impl=disable
            {OLD}=$OFFLOAD  # frees memory
        )
        python3() {{ printf '%s\\n' "$@"; }}
        {MAIN} "${{ARGS[@]}}" \\
            custom_reward_function.path="$HOME/my reward.py"
    """
    project.fixed("a.sh", script, "--to", "0.9.1")
    printed = subprocess.check_output(["bash", "a.sh"], text=True, env={**os.environ, "HOME": "/h"})
    assert printed.splitlines()[2:] == [f"{NEW}=True", "reward.custom_reward_function.path=/h/my reward.py"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "xargs python -m verl.trainer.main_ppo < args.txt"),
        ("a.sh", "cat args.txt | parallel python -m verl.trainer.main_ppo {}"),
        ("a.sh", "python -m verl.trainer.main_ppo actor_rollout_ref.actor.{grad_clip,entropy_coeff}=0.3"),
        ("a.sh", "python -c 'from verl.trainer.main_ppo import TaskRunner'"),
        ("a.sh", "python - <<EOF\nimport verl.workers.fsdp_workers\nEOF"),
        ("Makefile", "go:\n\tpython -m verl.trainer.main_ppo $(ARGS)"),
        ("Dockerfile", 'CMD ["python", "-m", "verl.trainer.main_ppo"]'),
    ],
)
def test_what_is_not_followed_is_never_called_supported(project, name, text):
    assert [rule for _, rule, _ in project.check(name, text + "\n")] == ["unchecked"]
    assert "Supports" not in project.run("check").stdout


def test_a_remark_about_verl_is_not_unchecked(project):
    project.write("a.sh", "# from verl.a import b\necho 'import verl.a'\n")
    project.write("Makefile", "# python -m verl.trainer.main_ppo\n")
    assert project.findings() == []


def test_a_script_is_known_by_its_first_line(project):
    project.write("LICENSE", "python -m verl.trainer.main_ppo actor_rollout_ref.actor.grad_clip=0.3\n")
    project.write("installer", b"#!/bin/sh\n\0")
    project.write("go", "#!/usr/bin/env bash\npython -m verl.trainer.main_ppo actor_rollout_ref.actor.grad_clip=0.3\n")
    assert [(row["path"], row["rule"]) for row in project.findings()] == [("go", "inert-key")]
