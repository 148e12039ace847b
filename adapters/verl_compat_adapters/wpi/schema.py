"""The WPI driver's gRPC messages and services."""

from pathlib import Path

from verl_compat._grpc_schema import Schema

SCHEMA = Schema(Path(__file__).with_name("wpi.proto"))
