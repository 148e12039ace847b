"""The WPI driver's gRPC messages and services."""

from enum import IntEnum
from pathlib import Path

from verl_compat._grpc_schema import Schema

SCHEMA = Schema(Path(__file__).with_name("wpi.proto"))


class Capability(IntEnum):
    ON_THE_FLY_RESHAPING = 2
    # Ours, far from upstream's numbers: one Propagate may fill any GPUs, those of the sender's node too.
    ANY_TARGETS = 1000
