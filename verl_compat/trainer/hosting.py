"""Takes a trainer that `verl_compat.run` did not build through the stages: a program's own, or an older one."""

from __future__ import annotations

import copy
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeGuard

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import PROJECTS, refuse_shared_gpus
from verl_compat.agent_loop import prompts
from verl_compat.catalog.maths import INSTALLED, KEY, SOURCE_VARIABLE, Rule
from verl_compat.checkpoints import base_models, resuming, saving
from verl_compat.cluster import pools, watch as cluster_watch
from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original, VerlTrainer
from verl_compat.installed.source import ALLOW_LOSS, DRIVER_FOLDER, SOURCE
from verl_compat.job_config import like, settling
from verl_compat.maths import choice
from verl_compat.reward import contract
from verl_compat.trainer import curves
from verl_compat.trainer.base import Finished
from verl_compat.trainer.loops import v1_dump
from verl_compat.trainer.session import log_plain_values
from verl_compat.workers import groups

#: These start workers for `run`, `Workers` and `Rollout`, which go through the stages by themselves.
_OURS = ("verl_compat.workers.workers", "verl_compat.rollout.rollout", "verl_compat.trainer.runner")
_FOLDERS = ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir")
_TRAINER_NAME, _PINS = "async_training.trainer_name", "ray_pg_extra_resources"
_DYNAMIC_CRITIC = "critic.use_dynamic_bsz"

#: What the latest trainer of this process holds, until its `fit` ends or another trainer starts.
_held = ExitStack()


def host_caller(settle: Callable[[DictConfig], DictConfig]) -> bool:
    """For the trainer that is starting its workers now, if there is one. `settle` takes the trainer's config.

    Only the call stack leads to it: a copy of verl's trainer shares no class with verl's, and never hands itself over.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith(_OURS):
            break
        if frame.f_code.co_varnames[:1] == ("self",) and _is_trainer(trainer := frame.f_locals.get("self")):
            if not vars(trainer).get("_verl_compat_hosts"):
                _host(trainer, settle)
            return True
    return False


def settle_in_place(config: DictConfig) -> DictConfig:
    """For a trainer on the installed verl's workers. It has the installed maths, unless the job asks for others."""
    with _written_for_installed_by_default():
        settling.settle(config, verl_loop="async_training" not in config, resumes=True)
    refuse(*unread_keys(config))
    rollout = config.actor_rollout_ref.rollout
    if rollout.get("mode") == "async" and config.actor_rollout_ref.hybrid_engine and not traits.ALWAYS_WAKES_SERVERS:
        # Servers get their weights as they wake, so with this off they would never get any.
        rollout.free_cache_engine = True
    if _reads_in_other_order(config):
        _refuse_maths(config, "this trainer shuffles its data in the installed release's order", "data.shuffle=False")
    return config


def differing_rules(config: DictConfig) -> frozenset[Rule]:
    """Where the job's maths are not the installed release's."""
    with _written_for_installed_by_default():
        like.prepare(trial := copy.deepcopy(config), resumes=True)
    maths = choice.chosen(trial)
    rules = maths.rules ^ choice.installed().rules if maths else frozenset()
    is_gspo = OmegaConf.select(config, "actor_rollout_ref.actor.policy_loss.loss_mode") == "gspo"
    return rules if is_gspo else rules - {Rule.GSPO_READS_AGG_MODE}


def _reads_in_other_order(config: DictConfig) -> bool:
    """A trainer has built its loader by the time that we see it."""
    data = config.data
    if not data.get("shuffle") or (data.get("sampler") or {}).get("class_path"):
        return False
    rules = differing_rules(config)
    return Rule.STATEFUL_SAMPLER in rules or (Rule.DEFAULT_SEED_IS_ONE in rules and data.get("seed") is None)


def _refuse_maths(config: DictConfig, cause: str, setting: str) -> None:
    refuse(
        f"The job is to have the maths of {OmegaConf.select(config, KEY)}, and {cause}. Set {setting}, pass "
        f"--like {INSTALLED} to take those of verl {detect().release}, or train with verl_compat.run."
    )


def unread_keys(config: DictConfig) -> list[str]:
    # The second name is the default in llm-d's fork of verl, where it means no hooks.
    keys = [key for key in (_TRAINER_NAME, _PINS) if OmegaConf.select(config, key) not in (None, "fully_async", {})]
    return [f"This trainer would ignore {key}. Unset it, or train with verl_compat.run." for key in keys]


def refuse(*problems: str) -> None:
    if problems and not os.environ.get(ALLOW_LOSS):
        raise ConfigError("\n".join(problems))


@contextmanager
def _written_for_installed_by_default() -> Iterator[None]:
    with ExitStack() as undo:
        if SOURCE_VARIABLE not in os.environ:
            os.environ[SOURCE_VARIABLE] = INSTALLED
            undo.callback(os.environ.pop, SOURCE_VARIABLE)
        yield


def _is_trainer(candidate: object) -> TypeGuard[VerlTrainer]:
    classes = type(candidate).__mro__
    has_adapter = not os.environ.get(SOURCE) and any(c.__module__.partition(".")[0] in PROJECTS for c in classes)
    # The fully async rollouter extends the trainer's class, and saves into the trainer's folder.
    if has_adapter or not hasattr(type(candidate), "fit") or any("Rollouter" in c.__name__ for c in classes):
        return False
    config = getattr(candidate, "config", None)
    return isinstance(config, DictConfig) and "actor_rollout_ref" in config and "trainer" in config


def _host(trainer: Any, settle: Callable[[DictConfig], DictConfig]) -> None:
    _held.close()
    refuse_shared_gpus()
    log_plain_values.apply()
    v1_dump.add_reward_columns(trainer)
    _in_drivers_folder(trainer.config)
    had_dynamic_critic = OmegaConf.select(trainer.config, _DYNAMIC_CRITIC)
    config = settle(trainer.config)
    # An older trainer gets its maths from its adapters.
    if not os.environ.get(SOURCE):
        _give_maths(trainer, config, had_dynamic_critic)
    base_models.refuse_misread(config)
    resuming.check(config)
    for name in ("train_dataset", "val_dataset"):
        if (dataset := getattr(trainer, name, None)) is not None:
            prompts.check_dataset(dataset, config)
    watch = cluster_watch.watch()
    guard = _held.enter_context(saving.save(config, watch))
    _held.enter_context(curves.kept(config, from_logger=True))
    if hasattr(trainer, "_save_checkpoint"):
        guard(trainer)
    _held.enter_context(pools.limit_waiting())
    _held.enter_context(groups.start_workers(trainer if _has_verl_loader(trainer) else None, config))
    if not inspect.iscoroutinefunction(trainer.fit):
        if _resumes_in_fit(trainer):
            _resume.on(trainer, trainer, False)
        _fit_in_stages.on(trainer, trainer, config, watch.watching)
    trainer._verl_compat_hosts = True


def _give_maths(trainer: VerlTrainer, config: DictConfig, had_dynamic_critic: object) -> None:
    from verl_compat.trainer import hosted_maths

    if OmegaConf.select(config, _DYNAMIC_CRITIC) != had_dynamic_critic:
        _refuse_maths(config, "this trainer has read its critic's settings already", f"{_DYNAMIC_CRITIC}=True")
    if OmegaConf.select(config, choice.SHUFFLE_SEED) is not None and not hosted_maths.inherits_order(trainer):
        cause = "those shuffle the mini-batches in verl's _balance_batch, which this trainer does not inherit"
        _refuse_maths(config, cause, "shuffle=False for the actor and the critic")
    _held.enter_context(hosted_maths.install(trainer, config))


def _in_drivers_folder(config: DictConfig) -> None:
    for key in _FOLDERS:
        if (path := config.trainer.get(key)) and "://" not in path and DRIVER_FOLDER in os.environ:
            # verl takes ~ for a folder's name, and may have saved there.
            places = [os.path.join(os.environ[DRIVER_FOLDER], each) for each in (path, os.path.expanduser(path))]
            config.trainer[key] = next(filter(os.path.exists, places), places[1])


def _resumes_in_fit(trainer: VerlTrainer) -> bool:
    """The v1 trainer does not, and has no `init_workers`."""
    return hasattr(trainer, "_load_checkpoint") and hasattr(trainer, "init_workers")


def _has_verl_loader(trainer: VerlTrainer) -> bool:
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = getattr(trainer, "train_dataloader", None)
    return isinstance(loader, StatefulDataLoader) and loader.batch_size is not None


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer.fit")
def _fit_in_stages(
    trainer: VerlTrainer,
    config: DictConfig,
    watching: Callable[[], AbstractContextManager[object]],
    fit: Original,
    *args: object,
    **options: object,
) -> object:
    """verl's loops train on NaN scores, and some wait for a dead actor for ever."""
    with _held, watching() if threading.current_thread() is threading.main_thread() else nullcontext():
        if _resumes_in_fit(trainer):
            _resume.on(trainer, trainer, True)
        if not os.environ.get(SOURCE):
            _held.enter_context(contract.check_before_advantages.apply())
            # The v1 trainer gets its manager as an argument.
            managers = (getattr(trainer, "async_rollout_manager", None), *args, *options.values())
            for workers in filter(None, (getattr(each, "agent_loop_workers", None) for each in managers)):
                prompts.hold_agent_loops(workers, config)
        try:
            # The v1 trainer has loaded its checkpoint by now.
            _end_if_finished(trainer)
            return fit(*args, **options)
        except Finished:
            print(f"verl-compat: The job has taken all its {trainer.total_training_steps} steps.", file=sys.stderr)
            return None


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer._load_checkpoint")
def _resume(trainer: VerlTrainer, may_end: bool, load: Original, *args: object, **options: object) -> object:
    """verl can lose the place in the data, and takes one more step when it resumes a finished job."""
    from verl_compat.checkpoints import place_in_data

    results = []
    if _has_verl_loader(trainer):
        place_in_data.resume(trainer, lambda: results.append(load(*args, **options)), counts_epochs=True)
    else:
        results.append(load(*args, **options))
    if may_end:
        _end_if_finished(trainer)
    return results[0]


def _end_if_finished(trainer: VerlTrainer) -> None:
    last = getattr(trainer, "total_training_steps", None)
    if last and getattr(trainer, "global_steps", 0) >= last and not trainer.config.trainer.get("val_only"):
        raise Finished
