"""verl's own source, checked against its own release. Each error here is a fault in that wheel."""

import pytest

import verl_compat
from verl_compat.catalog.stored import StoredRelease, api
from verl_compat.check.python.signatures import parse_spec

FAULTS = {
    "0.6.0": {"ClientManager", "DynamicGenDataset", "load_megatron_optimizer", "offload_megatron_optimizer"},
    # free_cache_engine is read under reward_model.rollout, which the shipped config lacks.
    "0.6.1": {
        "ClientManager",
        "DynamicGenDataset",
        "load_megatron_optimizer",
        "offload_megatron_optimizer",
        "free_cache_engine",
    },
    "0.7.0": {"ClientManager", "quant_weights_by_name"},
    "0.7.1": {"ClientManager", "SGLangFP8QuantizerHelper", "TRTLLMReplica", "VeOmniCriticConfig", "trainer_mode"},
    "0.8.0": {"model_config"},
}


@pytest.mark.verl
def test_a_wheel_has_no_errors_but_its_own_faults(project):
    installed = verl_compat.detect()
    if not (installed.path.parent / f"verl-{installed.release}.dist-info").exists():
        pytest.skip("a checkout has other faults than the wheel")
    found = project.findings(str(installed.path), "--verl", installed.release)
    errors = {row["subject"].rpartition(".")[2] for row in found if row["severity"] == "error"}
    assert errors == FAULTS.get(installed.release, set())


def test_the_quick_reading_of_each_signature_agrees_with_pythons():
    release = StoredRelease("0.9.1")
    paths = {spec: f"{module}:{name}" for module in release.modules() for name, spec in release.names(module).items()}
    functions = {
        spec: path
        for spec, path in paths.items()
        if spec.startswith(("def(", "async def(")) and api("0.9.1").signature(path)
    }
    assert len(functions) > 1000
    for spec, path in functions.items():
        parameters = api("0.9.1").signature(path).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        assert parse_spec(spec, False) == (
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
            {p.name for p in named if p.default is p.empty},
            any(p.kind == p.VAR_POSITIONAL for p in parameters),
            any(p.kind == p.VAR_KEYWORD for p in parameters),
        )
