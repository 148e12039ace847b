"""The manual's manifests agree with themselves, and with the settings that the adapter reads."""

import json
from pathlib import Path

import yaml

from verl_compat_adapters.timeslice.settings import read_settings

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/timeslice.md").read_text("utf-8")


def test_only_the_trainer_is_labelled_and_every_pod_has_the_same_settings(monkeypatch):
    claim, job = yaml.safe_load_all((ROOT / "examples/kubernetes/timeslice.yaml").read_text("utf-8"))
    cluster = job["spec"]["rayClusterSpec"]
    head, trainer, rollout = (group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    variables = [pod["spec"]["containers"][0]["env"] for pod in (head, trainer, rollout)]
    assert variables[1:] == variables[:2]
    for variable in variables[0]:
        monkeypatch.setenv(variable["name"], variable["value"])
    _, name, group = read_settings()

    assert trainer["metadata"]["labels"] == {"timeslice.io/job-id": name, "timeslice.io/group": group}
    assert "metadata" not in head and "metadata" not in rollout
    assert trainer["spec"]["nodeSelector"] == {f"group.timeslice.io/{group}": "true"}
    assert trainer["spec"]["resourceClaims"][0]["resourceClaimName"] == claim["metadata"]["name"]
    for workers in cluster["workerGroupSpecs"]:
        (resource,) = json.loads(json.loads(workers["rayStartParams"]["resources"]))
        assert f"{workers['groupName']}_pool:{{{resource}:1}}" in PAGE
