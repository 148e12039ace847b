"""The `Workers` class."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat.algorithms.registry import chosen_policy_loss
from verl_compat.catalog.maths import Rule
from verl_compat.checkpoints import base_models, of_groups, output_folder
from verl_compat.cluster import placement, pools
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.installed import choices
from verl_compat.job_config import like, settling
from verl_compat.maths import choice, order
from verl_compat.workers import batches, engine, legacy
from verl_compat.workers.losses import Losses

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl import DataProto
    from verl.single_controller.ray import RayResourcePool, RayWorkerGroup

    from verl_compat.installed.protocols import Batch, WorkerGroup


HOW_TO_GET = {
    "ref": "Set actor_rollout_ref.actor.use_kl_loss or algorithm.use_kl_in_reward",
    "critic": "Set critic.enable=true or algorithm.adv_estimator=gae",
}


class Workers:
    """Padded DataProto in; the same keys and metric names out, on every release.

    `actor`, `ref` and `critic` are verl's worker groups, with their models built, and `pool` is the resource
    pool that they stand on. No method changes the batch that it is given.
    """

    def __init__(
        self,
        config: DictConfig,
        *,
        actor: RayWorkerGroup,
        ref: RayWorkerGroup | None = None,
        critic: RayWorkerGroup | None = None,
        pool: RayResourcePool | None = None,
    ) -> None:
        self._set_up(config, settling.checked_copy(config, rollout=False), pool, actor, ref, critic)

    @classmethod
    def create(cls, config: DictConfig) -> Workers:
        """Start the roles that `config` needs, on `trainer.nnodes` x `trainer.n_gpus_per_node` GPUs."""
        settled = settling.checked_copy(config, rollout=False)
        if settled.actor_rollout_ref.hybrid_engine:
            settling.check_servers(settled)
        base_models.make_readable(settled, here=True)
        return cls._start(config, settled, settling.for_training(settled))

    @classmethod
    def _start(
        cls, asked_for: DictConfig, settled: DictConfig, for_training: DictConfig, *, is_locked: bool = False
    ) -> Workers:
        """`is_locked` says that the caller takes turns with any other jobs on these GPUs."""
        if not is_locked:
            refuse_shared_gpus()
        pools.connect(settled)
        with ExitStack() as cleanup:
            pool = pools.create_pool("global_pool", placement.pool_shape(settled.trainer, "trainer"), cleanup)
            # The pool may have waited for new nodes.
            base_models.make_readable(settled)
            base_models.follow(for_training, settled)
            groups = (engine if choices.uses_engine(settled) else legacy).start(for_training, pool, cleanup)
            workers = cls.__new__(cls)._set_up(asked_for, settled, pool, **groups)
            workers._cleanup, workers._is_as_configured = cleanup.pop_all(), True
        return workers

    def _set_up(
        self,
        asked_for: DictConfig,
        settled: DictConfig,
        pool: RayResourcePool | None,
        actor: RayWorkerGroup,
        ref: RayWorkerGroup | None = None,
        critic: RayWorkerGroup | None = None,
    ) -> Workers:
        """The constructor's work, for a config that is settled already."""
        self.actor, self.ref, self.critic, self.pool = actor, ref, critic, pool
        self._use(settled)
        # A checkpoint that names other maths has this settled again.
        self._asked_for = copy.deepcopy(asked_for)
        self._cleanup = ExitStack()
        self._closed = self._is_as_configured = False
        return self

    @property
    def native(self) -> RayWorkerGroup:
        """verl's worker group of the actor."""
        return self.actor

    def log_probs(self, batch: DataProto) -> DataProto:
        """`old_log_probs` and `entropys` of the responses under the actor, zero at padding."""
        section = self.config.actor_rollout_ref.rollout
        return self._infer("actor", self._calls.log_probs, batch, section.log_prob_micro_batch_size_per_gpu)

    def ref_log_probs(self, batch: DataProto) -> DataProto:
        """`ref_log_prob` of the responses under the reference policy, zero at padding."""
        section = self.config.actor_rollout_ref.ref
        return self._infer("ref", self._calls.ref_log_probs, batch, section.log_prob_micro_batch_size_per_gpu)

    def values(self, batch: DataProto) -> DataProto:
        """The critic's `values`, zero where `response_mask` is."""
        micro_batch = self.config.critic.ppo_micro_batch_size_per_gpu
        output = self._infer("critic", self._calls.values, batch, micro_batch)
        if "response_mask" in batch.batch:
            output.batch["values"] *= batch.batch["response_mask"]
        return output

    def update_actor(self, batch: DataProto) -> dict[str, float]:
        """Train on `old_log_probs` and `advantages`, and on `ref_log_prob` if there is a KL loss."""
        self._group("actor")
        actor = self.config.actor_rollout_ref.actor
        needed = ["old_log_probs", "advantages", *(["ref_log_prob"] if actor.use_kl_loss else [])]
        batch = self._whole_mini_batches(batch, needed, "actor_rollout_ref.actor", actor.ppo_mini_batch_size)
        return self._update("actor", self._calls.update_actor, batch)

    def update_critic(self, batch: DataProto) -> dict[str, float]:
        """Train on `values` and `returns`."""
        self._group("critic")
        size = self.config.critic.ppo_mini_batch_size
        batch = self._whole_mini_batches(batch, ["values", "returns"], "critic", size)
        return self._update("critic", self._calls.update_critic, batch)

    def save(self, path: str | os.PathLike[str], step: int = 0) -> None:
        """Write `path/actor` and `path/critic`, as verl's trainer does under `global_step_N`."""
        of_groups.save(self.config, self._trained_groups(), _absolute(path), step)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore what `save` or verl's trainer wrote. A rollout keeps its weights until the next sync."""
        groups = self._trained_groups()
        folder = of_groups.check(self.config, groups, _absolute(path), as_configured=self._is_as_configured)
        if (name := like.of_checkpoint(self.config, folder)) is not None:
            settled = settling.checked_copy(like.with_implied(self._asked_for, name), rollout=False)
            base_models.follow(settled, self.config)
            self._use(like.switched(self.config, settled, folder))
        of_groups.load(groups, folder)

    def close(self) -> None:
        """Free the actors and GPUs that `create` took. Groups that the caller brought are left running."""
        import ray

        was_open, self._closed = not self._closed, True
        with self._cleanup, suppress(ray.exceptions.RayError):
            if was_open and not self._is_as_configured and ray.is_initialized():
                self._losses.uninstall()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy sent to another process uses the same workers, and does not own them."""
        return {**vars(self), "_cleanup": ExitStack()}

    def _group(self, role: str) -> WorkerGroup:
        if self._closed:
            raise VerlCompatError("These Workers are closed. Create new ones.")
        if (group := getattr(self, role)) is None:
            raise ConfigError(f"These Workers have no {role}. {HOW_TO_GET[role]}, or pass {role}= to Workers().")
        return group

    def _use(self, config: DictConfig) -> None:
        self.config = config
        # The group decides, not the config: projects bring workers of their own.
        calls: Callable[..., engine.Calls | legacy.Calls] = (
            engine.Calls if hasattr(self.actor, "set_loss_fn") else legacy.Calls
        )
        self._calls = calls(config, self.actor, self.ref, self.critic)
        self._losses = Losses(config, chosen_policy_loss(config), actor=self.actor, critic=self.critic)

    def _update(self, role: str, update: Callable[[Batch], dict[str, list[float]]], batch: Batch) -> dict[str, float]:
        if (maths := choice.chosen(self.config)) and Rule.FIXED_MINI_BATCHES in maths.rules:
            lengths, groups = batch.batch["attention_mask"].sum(-1).tolist(), {role: self._group(role)}
            rows, _ = order.deal(lengths, groups, self.config, maths, balanced=self.config.trainer.balance_batch)
            batch = batch if rows == sorted(rows) else batch.select_idxs(rows)
        self._losses.begin(role)
        logged = batches.summary(update(batch))
        self._losses.follow_maths(logged, role)
        # The maths add what their release would log.
        logged = batches.portable(logged)
        self._losses.add_own_metrics(logged, role)
        return logged

    def _infer(self, role: str, call: Callable[[Batch], Batch], batch: Batch, micro_batch: int | None) -> Batch:
        # Engine workers take only whole micro-batches.
        multiple = self._group(role).world_size * (micro_batch or 1)
        batch = batches.for_workers(batch, self.config.actor_rollout_ref.rollout.temperature)
        padding = batches.response_attention(batch) == 0
        output = batches.evenly(call, multiple, batch)
        for key in {"old_log_probs", "entropys", "ref_log_prob", "values"} & set(output.batch.keys()):
            output.batch[key] = output.batch[key].float().masked_fill(padding, 0)
        output.meta_info = {}
        return output

    def _whole_mini_batches(self, batch: Batch, needed: list[str], section: str, prompts: int) -> Batch:
        rollout = self.config.actor_rollout_ref.rollout
        batch = batches.for_workers(batch, rollout.temperature, needed)
        # Engine workers fail on a short mini-batch, and legacy ones quietly shrink its gradient.
        if len(batch) % (prompts * rollout.n):
            raise ValueError(
                f"The batch has {len(batch)} rows, and must have a multiple of {prompts * rollout.n}: "
                f"{section}.ppo_mini_batch_size ({prompts}) x actor_rollout_ref.rollout.n ({rollout.n})."
            )
        return batch

    def _trained_groups(self) -> dict[str, WorkerGroup]:
        return {role: self._group(role) for role in (["actor"] if self.critic is None else ["actor", "critic"])}


def _absolute(path: str | os.PathLike[str]) -> Path:
    """The workers have another working directory."""
    output_folder.refuse_remote("The path", os.fspath(path))
    return Path(path).expanduser().absolute()
