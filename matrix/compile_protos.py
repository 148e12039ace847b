"""Compiles each .proto file into the descriptor set beside it, which is what the adapters load.

Run it after a change to one: pip install grpcio-tools && python matrix/compile_protos.py
"""

from __future__ import annotations

import subprocess
import sys
from hashlib import sha256
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).parents[1]
PROTOS = sorted(path for folder in ("adapters", "tests") for path in (ROOT / folder).rglob("*.proto"))


def compile_proto(proto: Path) -> None:
    output = proto.with_suffix(".binpb")
    options = [f"--proto_path={proto.parent}", "--include_imports", f"--descriptor_set_out={output}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, proto.name], check=True)
    compiled = FileDescriptorSet.FromString(output.read_bytes())
    # So that a test can tell that the set is out of date, with no protoc.
    compiled.file[-1].source_code_info.location.add(leading_comments=_digest(proto))
    output.write_bytes(compiled.SerializeToString())


def is_fresh(proto: Path) -> bool:
    compiled = FileDescriptorSet.FromString(proto.with_suffix(".binpb").read_bytes())
    return compiled.file[-1].source_code_info.location[0].leading_comments == _digest(proto)


def _digest(proto: Path) -> str:
    return sha256(proto.read_text("utf-8").encode()).hexdigest()


if __name__ == "__main__":
    for path in PROTOS:
        compile_proto(path)
