import logging
import sys

import pytest

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat_adapters.wpi import WPICheckpointEngine
from verl_compat_adapters.wpi.client import driver_endpoint
from verl_compat_adapters.wpi.settings import Settings, driver_gpu, node_address


def test_the_upstream_plugins_settings_are_taken():
    given = {"buffer_id": 7, "claim_id": None, "socket_dir": "/s", "driver_port": "50060", "rollout_dtype": "bfloat16"}
    assert Settings.from_kwargs(given) == Settings(buffer_id="7", socket_dir="/s", driver_port=50060)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bufferid": "x"}, "wpi.bufferid is not a setting. The settings are buffer_id"),
        ({"zero_copy": "false"}, "zero_copy must be true or false"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"timeout": float("inf")}, "timeout must be a positive number"),
        ({"driver_port": "http"}, "driver_port must be a positive whole number"),
        ({"buffer_id": "team/run"}, "slash"),
        ({"buffer_id": "run__shard_1"}, "drivers cut a name"),
        ({"socket_dir": "/" + "d" * 90}, "bytes too long for a Unix socket"),
    ],
)
def test_wrong_settings_are_refused_when_the_engine_is_built(settings, words):
    with pytest.raises(ConfigError, match=words):
        WPICheckpointEngine(bucket_size=1 << 30, **settings)


def test_the_endpoint_is_chosen_in_the_upstream_order(tmp_path, monkeypatch):
    monkeypatch.setenv("WPI_SOCKET_DIR", str(tmp_path))
    settings, path = Settings(driver_port=7), tmp_path / "wpi-grpc.sock"
    assert driver_endpoint(settings) == f"unix:{path}"
    monkeypatch.delenv("WPI_FORCE_UNIX_SOCKET")
    assert driver_endpoint(settings) == "localhost:7"
    path.touch()
    assert driver_endpoint(settings) == f"unix:{path}"
    monkeypatch.setenv("WPI_DRIVER_ADDRESS", "127.0.0.1:9")
    assert driver_endpoint(settings) == "127.0.0.1:9"


def test_the_metadata_switch_points_to_the_node_ip(monkeypatch):
    assert node_address() == "127.0.0.1"
    monkeypatch.setenv("WPI_USE_GCE_METADATA", "1")
    with pytest.raises(ConfigError, match="Set WPI_NODE_IP"):
        node_address()
    monkeypatch.setenv("WPI_NODE_IP", "127.0.0.9")
    assert node_address() == "127.0.0.9"


def test_a_containers_gpus_are_mapped_to_the_hosts(monkeypatch):
    assert driver_gpu(3) == 3
    monkeypatch.setenv("WPI_GPU_INDICES", "4, 6")
    assert driver_gpu(1) == 6
    with pytest.raises(ConfigError, match="WPI_GPU_INDICES"):
        driver_gpu(2)


def test_a_missing_grpcio_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "verl_compat._grpc_schema")
    with pytest.raises(UnavailableError, match="`wpi` extra"):
        WPICheckpointEngine(bucket_size=1 << 30)


@pytest.mark.parametrize("root_level", ["NOTSET", "ERROR"])
def test_a_warning_shows_once_whatever_the_root_handlers_level(monkeypatch, capsys, root_level):
    logger, handler = logging.getLogger("verl_compat_adapters.wpi"), logging.StreamHandler()
    handler.setLevel(root_level)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    monkeypatch.setattr(logger, "handlers", [])
    WPICheckpointEngine(bucket_size=1 << 30)
    logger.warning("take note")
    assert capsys.readouterr().err == "take note\n"
