"""Unary gRPC clients and servers, built at run time from protobuf's descriptors.

Python code from protoc loads only on protobuf runtimes near its own version, and the user's install decides that
version. A descriptor set loads on all of them. `matrix/compile_protos.py` makes the one beside each .proto file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message


class Schema:
    """The messages and services of one .proto file."""

    def __init__(self, path: Path) -> None:
        files = descriptor_pb2.FileDescriptorSet.FromString(path.with_suffix(".binpb").read_bytes()).file
        file = files[-1]  # those before it are its imports
        self._package = file.package
        # A private pool, so that another copy of the same protocol may be loaded beside ours.
        self._pool = descriptor_pool.DescriptorPool()
        for each in files:
            self._pool.Add(each)
        # All are made now and kept, since older runtimes hold a class only weakly.
        messages = self._pool.FindFileByName(file.name).message_types_by_name
        self._classes = {name: message_factory.GetMessageClass(message) for name, message in messages.items()}

    def message(self, name: str) -> Callable[..., Message]:
        """The class of the message ``name``."""
        return self._classes[name]

    def stub(self, service: str, channel: grpc.Channel | grpc.aio.Channel) -> SimpleNamespace:
        """An object with one gRPC callable for each method: ``stub.Method(request, timeout=5)``."""
        return SimpleNamespace(
            **{
                method: channel.unary_unary(
                    f"/{self._package}.{service}/{method}", request.SerializeToString, response.FromString
                )
                for method, request, response in self._methods(service)
            }
        )

    def handler(self, service: str, servicer: object) -> grpc.GenericRpcHandler:
        """Serves ``servicer.Method(request, context)``. A method that it lacks is UNIMPLEMENTED."""
        return grpc.method_handlers_generic_handler(
            f"{self._package}.{service}",
            {
                method: grpc.unary_unary_rpc_method_handler(
                    getattr(servicer, method), request.FromString, response.SerializeToString
                )
                for method, request, response in self._methods(service)
                if hasattr(servicer, method)
            },
        )

    def _methods(self, service: str) -> Iterator[tuple[str, type[Message], type[Message]]]:
        for method in self._pool.FindServiceByName(f"{self._package}.{service}").methods:
            yield method.name, self._classes[method.input_type.name], self._classes[method.output_type.name]
