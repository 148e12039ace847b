"""The `Rollout` class."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from verl_compat.agent_loop import tool_calls, tool_loop, with_agent_loops
from verl_compat.checkpoints import base_models
from verl_compat.cluster import placement, pools, shipping, shutdown
from verl_compat.cluster.placement import own_replicas
from verl_compat.errors import VerlCompatError, WeightSyncError
from verl_compat.installed import choices
from verl_compat.job_config import settling
from verl_compat.reward import checks
from verl_compat.rollout import layout, scoring
from verl_compat.rollout.servers import Parts, start_servers
from verl_compat.rollout.threads import Gate, blocking, in_new_thread
from verl_compat.workers import Workers, batches, patches

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl import DataProto
    from verl.single_controller.ray import RayWorkerGroup


@blocking
def init_agent_loop_manager(config: DictConfig, *, tools: Sequence[Callable[..., object]] = ()) -> Rollout:
    """Start the workers and a rollout on their GPUs, and sync the weights. Closing the rollout closes both."""
    settled = settling.checked_copy(tool_loop.choose(config, tools))
    base_models.make_readable(settled, here=True)
    _check_template(settled)
    # The rollout's own checks would otherwise come after the models have loaded.
    gpus = sum(placement.pool_shape(settled.trainer, "trainer"))
    layout.check_hybrid(settled, gpus)
    gpus += checks.check(settled, has_pool=True)
    for_training = settling.for_training(settled)
    pools.check_cluster(settled, gpus=gpus)

    with placement.holding_nodes(gpus), ExitStack() as cleanup:
        workers = cleanup.enter_context(Workers._start(config, settled, for_training))
        rollout = Rollout._start(settled, workers, tools)
        cleanup.push(rollout._cleanup)
        rollout.sync_weights(0)
        rollout._cleanup = cleanup.pop_all()
    rollout._workers_outlive = False
    return rollout


def _check_template(config: DictConfig) -> None:
    if tool_calls.schemas_of(config):
        tool_calls.check_template(*choices.tokenizer_and_processor(config), config)


class Rollout:
    """verl's agent loop manager (`native`) with its servers. Build it with `create`.

    An awake rollout keeps its weights until `sync_weights`. A sleeping one has given up its memory, weights
    included, so waking it, which generating does if need be, loads the trainer's weights of that moment.
    """

    def __init__(
        self,
        config: DictConfig,
        workers: Workers | None,
        parts: Parts,
        reward: scoring.Reward,
        cleanup: ExitStack,
    ) -> None:
        self.config = config
        self.workers = workers
        self.native = parts.manager
        # verl's token-level client: `await client.generate(request_id, prompt_ids=..., sampling_params=...)`.
        self.client = parts.client
        self.addresses: list[str] = [replica.server_address for replica in parts.replicas]
        self._parts, self._reward, self._cleanup = parts, reward, cleanup
        self._workers_outlive = workers is not None
        self._awake = workers is None
        self._step = 0
        self._closed = False
        self._gate = Gate()

    @classmethod
    @blocking
    def create(
        cls,
        config: DictConfig,
        workers: Workers | RayWorkerGroup | None = None,
        *,
        tools: Sequence[Callable[..., object]] = (),
    ) -> Rollout:
        """Start servers on the GPUs of `workers`, which is `Workers` or the actor's worker group.

        With none, the servers are standalone: they take GPUs of their own and load the model from its path.
        The model may call `tools`, as in `run`.
        """
        settled = settling.checked_copy(tool_loop.choose(config, tools))
        if workers is not None and not isinstance(workers, Workers):
            pool = getattr(workers, "resource_pool", None)
            workers = Workers.__new__(Workers)._set_up(config, settled, pool, actor=workers)
        return cls._start(settled, workers, tools)

    @classmethod
    def _start(
        cls, config: DictConfig, workers: Workers | None, tools: Sequence[Callable[..., object]] = ()
    ) -> Rollout:
        group, pool = (None, None) if workers is None else (workers._group("actor"), workers.pool)
        gpus = checks.check(config, has_pool=pool is not None)
        earlier = None if group is None else layout.earlier_servers(group)
        if group is None:
            gpus += settling.place_standalone(config)
        else:
            layout.check_hybrid(config, group.world_size)
        if earlier:
            layout.check_takeover(earlier, config)
        pools.check_cluster(config, gpus=gpus, new_servers=not (earlier and earlier.replicas))
        if group is None:
            placement.require_pools(layout.standalone_pools(config))
        base_models.make_readable(config, here=True)
        _check_template(config)
        config = with_agent_loops(config, tools)

        if group is not None and earlier and not earlier.replicas:
            shipping.run_in(group, patches.forget_server, role="actor")
        with shutdown.clean_up() as cleanup:
            with placement.holding_nodes(gpus), placement.owning_leftovers(cleanup):
                reward = scoring.start(config, pool, cleanup)
                parts = start_servers(config, group, pool, reward, cleanup)
            if workers is not None:
                stays = layout.stays_in_workers(config)
                servers = layout.Servers(config.actor_rollout_ref.rollout, parts.replicas if stays else None)
                layout.remember(workers.actor, servers)
                cleanup.callback(servers.release)
                if stays and not earlier:
                    own_replicas(parts.replicas, workers._cleanup)
            return cls(config, workers, parts, reward, cleanup.pop_all())

    @blocking
    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """Run each row's agent loop. The result has verl's tensors, `rm_scores` and the prompts' own columns."""
        prompts = batches.shallow_copy(prompts)
        with self._gate.shared(self._wake):
            loops = len(self.native.agent_loop_workers)
            output = batches.evenly(self.native.generate_sequences, loops, batches.shallow_copy(prompts))
        output.non_tensor_batch = {**prompts.non_tensor_batch, **output.non_tensor_batch}
        if self._reward.score and "rm_scores" not in output.batch:
            with self._alone():
                if self._reward.shares_gpus:
                    self._sleep()
                scores = self._reward.score(batches.shallow_copy(output))
            output.batch.update(scores.batch)
            output.non_tensor_batch.update(scores.non_tensor_batch)
            output.meta_info.update(scores.meta_info)
        return output

    async def agenerate_sequences(self, prompts: DataProto) -> DataProto:
        """`generate_sequences` to await. Any number may be in flight."""
        return await asyncio.wrap_future(in_new_thread(lambda: self.generate_sequences(prompts)))

    @blocking
    def sync_weights(self, step: int | None = None) -> None:
        """Give the servers the trainer's weights, once the batches in flight have ended, and leave them awake."""
        if self.workers is None:
            raise WeightSyncError(
                "This rollout is standalone, so it has no trainer to take weights from. "
                "Pass workers to Rollout.create, or train with verl_compat.run(mode='separate')."
            )
        with self._alone():
            self._step = self._step if step is None else step
            # Engines reclaim their memory as they load, and some fail if they never gave it up.
            self._sleep()
            self._wake()

    @blocking
    def sleep(self) -> None:
        """Leave the GPUs' memory to the trainer. Standalone servers stay as they are."""
        with self._alone():
            self._sleep()

    @blocking
    def wake(self) -> None:
        """Undo `sleep`. Does nothing to a rollout that is awake."""
        with self._gate.shared(self._wake):
            pass

    @blocking
    def close(self) -> None:
        """Free the actors and GPUs that this rollout took. Batches in flight fail."""
        import ray

        was_open, self._closed = not self._closed, True
        with self._cleanup:
            # Up to 0.7.0 the engine's memory is held inside the workers.
            if was_open and self._workers_outlive and not self._gate.in_flight and ray.is_initialized():
                with suppress(ray.exceptions.RayError):
                    self._sleep()

    def __enter__(self) -> Rollout:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy sent to another process drives the same servers, and does not own them."""
        return {**vars(self), "_cleanup": ExitStack(), "_workers_outlive": False}

    def _sleep(self) -> None:
        if self._awake and self.workers is not None:
            self._awake = False
            self._parts.sleep()

    def _wake(self) -> None:
        self._refuse_if_closed()
        if self._awake:
            return
        try:
            self._parts.load_weights(self._step)
        except Exception as error:
            raise WeightSyncError(f"The weights of step {self._step} did not reach the rollout: {error}") from error
        self._awake = True

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._gate.alone():
            self._refuse_if_closed()
            yield

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise VerlCompatError("This Rollout is closed. Create a new one.")
