from types import SimpleNamespace

import pytest

from verl_compat.workers import patches


@pytest.mark.verl
def test_snapshots_wait_for_an_offload_that_is_under_way(monkeypatch):
    """As with CUDA, the host's copy arrives only when the device is waited for, or later."""
    import torch

    model, under_way = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), []

    def synchronize():
        while under_way:
            model.weight.fill_(under_way.pop())

    monkeypatch.setattr("verl.utils.device.get_torch_device", lambda: SimpleNamespace(synchronize=synchronize))
    worker = SimpleNamespace(actor=SimpleNamespace(engine=SimpleNamespace(module=model)))
    worker.save_model_to_cpu = worker.restore_model_from_cpu = lambda key: None
    patches.copy_snapshots(worker)

    under_way.append(3)
    worker.save_model_to_cpu(0)
    under_way.append(7)
    worker.restore_model_from_cpu(0)
    synchronize()
    assert model.weight.item() == 3
