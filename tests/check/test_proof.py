"""What `fix` writes means the same. Real bash and real Hydra judge, on scripts and configs drawn at random."""

import random
import subprocess

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import OmegaConf

JOB = "python -m verl.trainer.main_ppo"
CLIP = "actor_rollout_ref.actor.grad_clip"
SAVED = "actor_rollout_ref.actor.checkpoint"
#: What each old override is on 0.9.1.
NEW = {
    f"{CLIP}=0.3": ["actor_rollout_ref.actor.optim.clip_grad=0.3"],
    "data.sampler.class_path=null": [],
    f"{SAVED}.contents=[model]": [f"{SAVED}.save_contents=[model]"],
}
#: `fix` writes this as a second word. By default it follows the first.
IMPLIED = f"{SAVED}.load_contents=[model]"
#: Ways to hold the words W, each with the expansions that reach them, as a whole and in part.
HOLDERS = [
    ('X="W"; BODY', ["$X"], ["$X", "${X##*.}", "${#X}", "${X/=/_}", "${!NAME}"]),
    ("X=(W); BODY", ['"${X[@]}"', '"${X[@]:1}"', "${X[0]}"], ["${X[1]}", "${#X[@]}", "${X[*]}", "${X[$ONE]}"]),
    ("X=(W); X[1]=trainer.nnodes=9; BODY", ['"${X[@]}"'], ["${X[0]}"]),
    ("for X in W; do BODY; done", ['"$X"', "$X"], ["$X", "${X%=*}"]),
    ("go() { BODY; }; go W", ['"$@"', '"$1"', '"${@:2}"', "$2"], ["$1", "$2", "$#", "$*"]),
    ("go() { shift; BODY; }; go W", ['"$@"'], ["$1"]),
    ("set -- W; BODY", ['"$@"', '"$2" "$1"'], ["$2", "$#"]),
    ('X=trainer.nnodes=8; if true; then X="W"; fi; BODY', ["$X"], ["$X"]),
    ('X=${UNSET:-"W"}; Y="$X"; BODY', ["$Y", "$X $Y"], ["$X", "$Y"]),
]
STARTS = ["JOB ALL", "JOB ALL", "eval JOB ALL", "if true; then JOB ALL; fi", "JOB ALL | cat", "JOB ALL 2>&1"]
USES = [
    *[":"] * 9,
    'basename "saved/PART"',
    'echo "PART" | cat',
    'echo "PART" > name; cat name',
    'printf -v D "%s" "PART"; basename "d$D"',
    'show() { echo "PART"; }; basename "d$(show "$@" | cksum)"',
    'if false; then :; else basename "dPART"; fi',
    'case "PART" in *grad_clip*|*.contents*|*sampler*) basename old;; esac',
    '[[ "PART" == *grad_clip* ]] && basename old',
    "JOB \"trainer.default_local_dir='PART'\"",
]


def script(draw):
    holder, wholes, parts = draw.choice(HOLDERS)
    words = draw.sample([draw.choice(list(NEW)), "trainer.nnodes=2", "trainer.test_freq=5"], 3)
    steps = [draw.choice(STARTS).replace("ALL", draw.choice(wholes)), draw.choice(USES)]
    body = "; ".join(draw.sample(steps, 2)).replace("PART", draw.choice(parts)).replace("JOB", JOB)
    return "NAME=X; ONE=1\n" + holder.replace("W", " ".join(words)).replace("BODY", body) + "\n"


def behaviour(file):
    """All that bash prints, with the overrides of each job in their new spelling."""
    stub = 'python() { printf "job"; printf "\\t%s" "$@"; echo; }; . "$0"'
    lines = subprocess.run(["bash", "-c", stub, file], capture_output=True, text=True).stdout.splitlines()
    words = ([word for word in line.split("\t") if word != IMPLIED] for line in lines)
    return [[new for word in line for new in NEW.get(word, [word])] if line[0] == "job" else line for line in words]


def test_bash_does_the_same_after_fix(project, seeds=range(120)):
    texts = {seed: script(random.Random(seed)) for seed in seeds}
    files = {seed: project.write(f"run{seed}.sh", text) for seed, text in texts.items()}
    before = {seed: behaviour(file) for seed, file in files.items()}
    project.run("fix", "--to", "0.9.1")
    edited = [seed for seed, file in files.items() if file.read_text() != texts[seed]]
    assert len(edited) > len(seeds) / 5
    assert [texts[seed] for seed in edited if behaviour(files[seed]) != before[seed]] == []


HEAD = "hydra:\n  searchpath: [pkg://verl.trainer.config]\ndefaults: [ppo_trainer, _self_]\n"
OLD = "custom_reward_function"
VALUES = ["r.py", "'a # b'  # why", "&p-1 r.py", "&-p r.py", "|+\n    a\n", ">-\n    a\u2028    b", "${mine.own}"]
REFERENCES = [
    *["1"] * 6,
    *("${" + inside.replace("OLD", OLD) + "}" for inside in ("OLD.path", "OLD", "..OLD.name", "OLD[path]")),
    *("${" + inside.replace("OLD", OLD) + "}" for inside in ("OLD.${.which}", "oc.select:'OLD.path',none")),
    f"out/${{{OLD}.name}}/${{{OLD}.reward_kwargs.scale}}",
]
OVERRIDES = ["", "", f"{OLD}.name=g", f"{OLD}.reward_kwargs.scale=3", f"'mine.a=${{{OLD}.reward_kwargs}}'"]


def resolved(folder, base):
    words = subprocess.check_output(["bash", "-c", 'python() { printf "%s\\n" "$@"; }; . "$0"', folder / "go.sh"])
    overrides = [*words.decode().splitlines()[5:], f"hydra.searchpath=[{base}]"]
    loader = ConfigLoaderImpl(create_config_search_path(str(folder)))
    config = loader.load_configuration("job", overrides, RunMode.RUN, from_shell=False)
    return [OmegaConf.to_container(part, resolve=True) for part in (config.mine, config[OLD], config.reward[OLD])]


def test_hydra_resolves_the_same_after_fix(project, tmp_path_factory, seeds=range(12)):
    base, stub = tmp_path_factory.mktemp("verl"), {"path": None, "name": None}
    (base / "ppo_trainer.yaml").write_text(yaml.safe_dump({OLD: stub, "reward": {OLD: dict(stub)}}))
    for seed in seeds:
        draw = random.Random(seed)
        sections = [
            f"{OLD}:\n  name: f\n  reward_kwargs:\n    scale: 2\n    limit: null\n  path: {draw.choice(VALUES)}\n",
            f"mine:\n  own: o.py\n  which: path\n  a: {draw.choice(REFERENCES)}\n  b: {draw.choice(REFERENCES)}\n",
        ]
        folder = project.root / f"job{seed}"
        project.write(f"{folder}/.git/HEAD", "")
        project.write(f"{folder}/job.yaml", (HEAD + "".join(draw.sample(sections, 2))).encode())
        project.write(f"{folder}/go.sh", f'{JOB} -cp={folder} -cn job {draw.choice(OVERRIDES)} "$@"\n')
        mine, function, _ = resolved(folder, base)
        is_whole = project.run("fix", "--to", "0.9.1", str(folder)).exit_code == 0
        mine_now, left, moved = resolved(folder, base)
        arguments = left.get("reward_kwargs", {}) | moved.get("reward_kwargs", {})
        found = {name: moved[name] or left[name] for name in stub} | {"reward_kwargs": arguments}
        assert (mine_now, found) == (mine, function), seed
        assert not is_whole or moved == function, seed


@pytest.mark.parametrize(
    "files",
    [
        {"a.sh": f"{JOB} {CLIP}=0.3 'trainer.default_local_dir=${{hydra:job.override_dirname}}'"},
        {"a.sh": f"{JOB} --multirun {SAVED}.contents=[model],[extra]"},
        {"a.sh": f"export X={CLIP}=0.3\n{JOB} $X\nbash b.sh", "b.sh": 'mkdir "$X"'},
        {"a.sh": f"X={CLIP}=0.3\ngo() {{ {JOB} $X; }}", "b.sh": '. ./a.sh\ngo\nmkdir "$X"'},
        {"a.sh": f"X={CLIP}=0.3\n" + "[ -e a ] && Y=$Y.\n" * 7 + f"{JOB} $X"},
        {"a.yaml": f"run: '{JOB} ''{SAVED}.contents=[model, extra]'' trainer.nnodes=1'"},
        {"a.yaml": HEAD.replace("ppo_trainer, _self_", "_self_, ppo_trainer") + "ray_init:\n  num_cpus: 4\n"},
    ],
)
def test_what_cannot_be_proven_is_left_and_listed(project, files):
    written = {project.write(name, text.encode()): text for name, text in files.items()}
    result = project.run("fix", "--to", "0.9.1")
    assert (result.exit_code, "Fixed 0 problems" in result.stdout) == (1, True)
    assert {file: file.read_text() for file in written} == written


def test_the_other_keys_of_a_file_are_fixed(project):
    text = HEAD + f"{OLD}:\n  path: r.py\nmine: ${{{OLD}}}\ncritic:\n  grad_clip: 2.0\n"
    assert project.fixed("a.yaml", text, "--to", "0.9.1") == text.replace("grad_clip", "optim:\n    clip_grad")
    assert "Not rewritten: a job would get other settings." in project.run("fix", "--to", "0.9.1").stdout


@pytest.mark.parametrize("config", ["-cp $PWD/conf -cn job", "-cp /elsewhere -cn job", "-cp $PWD/conf -cn $NAME"])
def test_a_script_outside_the_given_path_keeps_its_key(project, config):
    text = HEAD + f"{OLD}:\n  reward_kwargs:\n    scale: 1\n"
    project.write("go.sh", f"{JOB} {config} {OLD}.reward_kwargs.scale=2")
    assert project.fixed("conf/job.yaml", text, "--to", "0.9.1", "conf") == text


def test_a_command_in_a_list_is_fixed(project):
    text = f"kind: !Ref pod\ncommand: [python, -m, verl.trainer.main_ppo]\nargs:\n- {CLIP}=0.3\n"
    assert project.fixed("pod.yaml", text, "--to", "0.9.1") == text.replace("grad_clip", "optim.clip_grad")
