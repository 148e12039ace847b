"""The loop of `sft`, on `Workers`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from omegaconf import DictConfig, OmegaConf
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.utils import tracking

from verl_compat.catalog.maths import STABLE, maths_of
from verl_compat.checkpoints import overwriting, place_in_data, resuming
from verl_compat.job_config import settling
from verl_compat.maths import order
from verl_compat.trainer.loops import parts
from verl_compat.workers import Workers

if TYPE_CHECKING:
    from verl_compat.installed.protocols import Batch
    from verl_compat.trainer.base import Metrics
    from verl_compat.trainer.conversations import Conversations
    from verl_compat.trainer.session import Session


class SupervisedTrainer:
    """It has the attributes of verl's trainers, by which the shared stages guard its saves and its resume."""

    workers: Workers

    def __init__(self, config: DictConfig, last_step: int, rows: Conversations, val_rows: Conversations | None) -> None:
        self.config, self.global_steps, self.total_training_steps = config, 0, last_step
        self._rows, self._val_rows = rows, val_rows
        sampler = order.sampler(config.data, rows, maths_of(STABLE)) if config.data.shuffle else None
        self.train_dataloader = StatefulDataLoader(
            rows, config.data.train_batch_size, sampler=sampler, collate_fn=rows.batch, drop_last=True
        )
        self._validated_step = self._saved_step = -1

    def train(self, session: Session) -> None:
        self.session, config, section = session, self.config, self.config.trainer
        session.begin_init(self)
        # The workers end with the job's actor.
        self.workers = Workers._start(config, config, settling.for_training(config), is_locked=True)
        self.actor_rollout_wg = self.workers.actor
        session.end_init()
        place_in_data.resume(self, self._load_checkpoint, counts_epochs=False)
        session.begin_training()
        settings = OmegaConf.to_container(config)
        self.logger = tracking.Tracking(section.project_name, section.experiment_name, section.logger, settings)
        with parts.closing_tracker(self):
            if section.val_before_train and self._val_rows:
                self._log(self._validate())
            while not (self._is_last or section.get("val_only")):
                for batch in self.train_dataloader:
                    self._take_step(batch)
                    if self._is_last:
                        return

    @property
    def _is_last(self) -> bool:
        return self.global_steps >= self.total_training_steps or self.session.stopping

    def _take_step(self, batch: Batch) -> None:
        started, step, tensors = time.perf_counter(), self.global_steps + 1, batch.batch
        self.global_steps = step
        self.session.begin_step(step, self.total_training_steps)
        tensors["advantages"] = tensors["response_mask"].float()
        # The workers ask for these, and the loss does not read them.
        tensors["old_log_probs"] = torch.zeros_like(tensors["advantages"])
        self.session.show_batch(batch)
        logged = self.workers.update_actor(batch)
        metrics = {
            "training/epoch": (step - 1) // len(self.train_dataloader),
            "train/loss": logged["actor/pg_loss"],
            "train/grad_norm": logged["actor/grad_norm"],
            "train/lr": logged["actor/lr"],
            "train/tokens": int(tensors["response_mask"].sum()),
            "timing_s/step": time.perf_counter() - started,
        }
        # The step's number comes last, as the sign that its line in the curve is whole.
        metrics |= {**self._validate_and_save(metrics), "training/global_step": step}
        self.session.log_and_end_step(metrics, self._log, self._validate_and_save)

    def _validate_and_save(self, metrics: Metrics | None = None) -> Metrics:
        """What is due and not done yet. It is called again if a hook has made this step the last."""
        step, section, validation = self.global_steps, self.config.trainer, {}
        is_due = self._is_last or (section.test_freq > 0 and step % section.test_freq == 0)
        if self._val_rows and is_due and self._validated_step != step:
            validation = self._validate()
        if section.save_freq > 0 and (self._is_last or step % section.save_freq == 0) and self._saved_step != step:
            is_last = self._is_last
            if may_save := self.session.may_save(is_last):
                # A job that is stopped in the save resumes after this step.
                self.session.curve.add({**(metrics or {}), **validation}, step)
                self._save_checkpoint()
            if may_save or is_last:
                self._saved_step = step
        return validation

    def _validate(self) -> Metrics:
        assert self._val_rows is not None
        loss = tokens = 0.0
        with self.session.validating(on_own_gpus=False) as metrics:
            for numbers in torch.arange(len(self._val_rows)).split(self.config.data.train_batch_size):
                batch = self._val_rows.batch(numbers.tolist())
                mask = batch.batch["response_mask"].bool()
                loss -= self.workers.log_probs(batch).batch["old_log_probs"][mask].sum().item()
                tokens += mask.sum().item()
            metrics["val/loss"] = loss / tokens
        self._validated_step = self.global_steps
        return metrics

    def _log(self, metrics: Metrics) -> None:
        self.logger.log(data=metrics, step=self.global_steps)

    def _save_checkpoint(self) -> None:
        """The same files as verl's trainers write, in the same order."""
        folder = Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")
        self.actor_rollout_wg.save_checkpoint(str(folder / "actor"), None, self.global_steps)
        torch.save(self.train_dataloader.state_dict(), folder / overwriting.DATA_FILE)
        folder.with_name(overwriting.LATEST_FILE).write_text(str(self.global_steps))

    def _load_checkpoint(self) -> None:
        if folder := resuming.checkpoint(self.config):
            self.actor_rollout_wg.load_checkpoint(str(folder / "actor"), del_local_after_load=False)
            self.global_steps = int(folder.name.rpartition("_")[2])
