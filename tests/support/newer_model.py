"""The tiny model in the form that transformers 5 saves, with rotary settings that are not the default."""

import json
import shutil

THETA = 5e6


def as_version_5(source, folder):
    shutil.copytree(source, folder)
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    config = {key: value for key, value in config.items() if not key.startswith("rope_")}
    config |= {"transformers_version": "5.10.4", "rope_parameters": {"rope_type": "default", "rope_theta": THETA}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({**tokenizer, "tokenizer_class": "TokenizersBackend"}))
    return folder


def in_hub_cache(source, cache, name):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    as_version_5(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return name


def thetas(process):
    """Of each role's model, from the frequencies that it computes with."""
    found = {}
    for role, worker in process.worker_dict.items():
        parts = [getattr(getattr(worker, name, None), "engine", None) for name in ("actor", "ref")]
        models = [getattr(part, "module", None) for part in (*parts, getattr(worker, "engine", None))]
        models += [getattr(worker, name, None) for name in ("actor_module_fsdp", "ref_module_fsdp", "critic_module")]
        for index, model in enumerate(model for model in models if model is not None):
            found[role, index] = _theta(model)
    return list(found.values())


def served_theta(server):
    return _theta(server.model)


def _theta(model):
    (frequencies,) = (value for name, value in model.named_buffers() if name.endswith(".inv_freq"))
    return float(frequencies[2]) ** -2
