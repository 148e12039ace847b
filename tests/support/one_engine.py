"""verl's FSDP engine in this process, as the only rank, without Ray."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from verl_compat.installed import traits
from verl_compat.installed.patching import Patch
from verl_compat.testing.cluster import ENVIRONMENT


@contextmanager
def patches_undone():
    """A worker keeps its patches for life, and a test's process must not."""
    apply = Patch.apply
    with ExitStack() as stack, mock.patch.object(Patch, "apply", lambda *args: stack.enter_context(apply(*args))):
        yield


@contextmanager
def one_engine(folder, prepare, **model_options):
    """`prepare` runs where `before_models` would."""
    if not traits.ENGINE_WORKERS:
        pytest.skip("this release has no engine workers")
    import torch.distributed

    from verl_compat.testing.backend import patches

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ENVIRONMENT))
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        stack.callback(torch.distributed.destroy_process_group)
        stack.enter_context(patches.applied(training=True))
        stack.enter_context(patches_undone())
        from verl.trainer.config import CheckpointConfig
        from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
        from verl.workers.engine.fsdp import FSDPEngineWithLMHead

        prepare()
        model = HFModelConfig(path=str(folder), enable_gradient_checkpointing=False, **model_options)
        vars(model)["model_type"] = "language_model"
        settings = FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False)
        engine = FSDPEngineWithLMHead(model, settings, FSDPOptimizerConfig(total_training_steps=1), CheckpointConfig())
        engine.initialize()
        yield engine
