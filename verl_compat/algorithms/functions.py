"""A user's function, ready to be sent to another process. Each checks its result, and its errors name it."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from verl_compat._background import finish
from verl_compat.cluster import shipping
from verl_compat.errors import AlgorithmError
from verl_compat.installed import traits
from verl_compat.reward import contract

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import Tensor

    from verl_compat.installed.protocols import Batch

#: 0.6.0 logs these for every loss, and gets zeros for them.
PLACEHOLDERS = ("actor/pg_clipfrac", "actor/pg_clipfrac_lower")
_metrics: list[tuple[str, float]] = []


class UserFunction:
    def __init__(self, kind: str, function: Callable[..., object]) -> None:
        self.label = f"The {kind} ({contract.name_of(function)})"
        self._pickled = shipping.pickled(function)

    @cached_property
    def _function(self) -> Callable[..., object]:
        return pickle.loads(self._pickled)

    def _call(self, *args: object, **options: object) -> Any:
        try:
            result = self._function(*args, **options)
            return finish(result) if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            raise AlgorithmError(f"{self.label} raised {type(error).__name__}: {error}") from error

    def _fail(self, fault: str) -> NoReturn:
        raise AlgorithmError(f"{self.label} {fault}.")

    def _per_token(self, result: Any, mask: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Its values, zero where the mask is, and its metrics."""
        import torch

        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        values, metrics = result if has_metrics else (result, {})
        if not torch.is_tensor(values) or values.shape != mask.shape:
            found = f"shape {tuple(values.shape)}" if torch.is_tensor(values) else f"a {type(values).__name__}"
            self._fail(
                f"returned {found}. It must return a tensor with one value for each token, of shape "
                f"{tuple(mask.shape)} like response_mask, or that and a dict of metrics"
            )
        values = values.masked_fill(mask == 0, 0)
        if not (finite := values.isfinite().all(-1)).all():
            self._fail(f"returned NaN or infinity for {int((~finite).sum())} of {len(finite)} responses")
        try:
            return values, {str(name): float(torch.as_tensor(value).detach()) for name, value in metrics.items()}
        except (TypeError, ValueError, RuntimeError):
            self._fail(f"returned a metric that is not one number, among {', '.join(map(str, metrics))}")


class Advantage(UserFunction):
    def __init__(self, name: str, function: Callable[..., object], config: DictConfig) -> None:
        super().__init__(f"advantage {name!r}", function)
        self._config = _section_and_job(config, config.algorithm)

    def __call__(self, batch: Batch) -> dict[str, float]:
        """Adds `advantages` and `returns` to the batch, and returns the function's metrics."""
        tensors = batch.batch
        advantages, metrics = self._per_token(self._call(batch, self._config), tensors["response_mask"])
        tensors["advantages"] = advantages = advantages.detach().float()
        if "returns" not in tensors:
            tensors["returns"] = advantages + tensors["values"] if "values" in tensors else advantages.clone()
        return metrics


class PolicyLoss(UserFunction):
    PARAMETERS = ("old_log_prob", "log_prob", "advantages", "response_mask", "config")

    def __init__(self, name: str, function: Callable[..., object], config: DictConfig) -> None:
        super().__init__(f"policy loss {name!r}", function)
        self._config = _section_and_job(config, config.actor_rollout_ref.actor)

    def __call__(
        self, old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, mask: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        # The workers differ in the type of the mask, and in what they leave under it.
        padding = mask == 0
        tensors = [tensor.float().masked_fill(padding, 0) for tensor in (old_log_prob, log_prob, advantages)]
        inputs = dict(zip(self.PARAMETERS, (*tensors, ~padding, self._config), strict=True))
        losses, metrics = self._per_token(self._call(**inputs), mask)
        if log_prob.requires_grad and not losses.requires_grad:
            self._fail("returned values that do not depend on log_prob, so there is no gradient")
        return losses, metrics


class BatchReward(UserFunction):
    def __init__(self, function: Callable[[Batch], object]) -> None:
        super().__init__("batch reward", function)

    def __call__(self, batch: Batch) -> None:
        """Puts its scores in place of the batch's, and a dict's other entries in columns of their own."""
        results = self._call(batch)
        if not hasattr(results, "__len__") or isinstance(results, Mapping) or getattr(results, "ndim", 1) != 1:
            self._fail(f"must return one score for each response, as a list or a flat array, not {results!r:.80}")
        if len(results) != len(batch):
            self._fail(f"returned {len(results)} scores for {len(batch)} responses")
        rows = [contract.checked(result, self.label, contract.row_name(batch, i)) for i, result in enumerate(results)]
        contract.put_scores(batch, rows)


def _section_and_job(config: DictConfig, section: DictConfig) -> DictConfig:
    from omegaconf import OmegaConf

    job, own = (OmegaConf.to_container(part, resolve=True) for part in (config, section))
    return OmegaConf.create({**job, **own}, flags={"readonly": True, "struct": True})  # type: ignore[dict-item]


def install_policy_loss(name: str, per_token: PolicyLoss, worker: object) -> None:
    """In the process of a worker. verl's own registry takes it, so nothing is patched."""
    from verl.trainer.ppo import core_algos
    from verl.utils.torch_functional import masked_mean

    returns_metrics = bool(traits.LOSSES_RETURN_METRICS)

    @core_algos.register_policy_loss(name)
    def policy_loss(
        *, loss_agg_mode: str, config: object, rollout_is_weights: Tensor | None = None, **tensors: Tensor
    ) -> tuple[object, ...]:
        mask, old, new = (tensors[key] for key in ("response_mask", "old_log_prob", "log_prob"))
        losses, metrics = per_token(old, new, tensors["advantages"], mask)
        _metrics.extend(metrics.items())
        if rollout_is_weights is not None:
            losses = losses * rollout_is_weights
        # Engine workers leave the size of the whole mini-batch there.
        loss = core_algos.agg_loss(losses, mask, loss_agg_mode, **getattr(config, "global_batch_info", {}))
        kl = masked_mean(old - new, mask).detach()
        return (loss, {"actor/ppo_kl": kl.item()}) if returns_metrics else (loss, kl * 0, kl, kl * 0)


def take_metrics(process: object) -> list[tuple[str, float]]:
    taken = list(_metrics)
    _metrics.clear()
    return taken
