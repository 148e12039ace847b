import copy
import warnings

import pytest
from omegaconf import OmegaConf

from verl_compat import VerlCompatWarning


@pytest.fixture
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from verl_compat.testing.model import write_model

    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return str(folder)


@pytest.fixture
def instantiate_sections(model_folder):
    """Turns a config's sections into verl's dataclasses, as its workers do. Models are replaced by a tiny one."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import HFModelConfig

    def instantiate(config):
        config = copy.deepcopy(config)
        OmegaConf.set_struct(config, False)
        roles = config.actor_rollout_ref
        for model in (roles.model, config.critic.model):
            model.path = model_folder
        config.critic.model.tokenizer_path = model_folder
        sections = {"actor": roles.actor, "rollout": roles.rollout, "critic": config.critic}
        if "_target_" in roles.ref:
            for name in [name for name in roles.ref if name.startswith("log_prob_")]:
                del roles.ref[name]
            roles.ref.ppo_micro_batch_size_per_gpu = 1
            sections["ref"] = roles.ref
        built = {name: omega_conf_to_dataclass(section) for name, section in sections.items()}
        model_class = None if "_target_" in roles.model else HFModelConfig
        return {**built, "model": omega_conf_to_dataclass(roles.model, model_class)}

    return instantiate
