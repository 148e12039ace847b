"""Unary gRPC clients and servers, built at run time from a .proto file.

Code from protoc loads only on protobuf runtimes near its own version, and the user's install decides that
version. The syntax read here is flat proto3: top-level messages, enums and services, with no imports,
options, maps or oneofs. Anything else is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD_TYPES = descriptor_pb2.FieldDescriptorProto
_FILE = r'syntax = "proto3";|package ([\w.]+);|(message|enum|service) (\w+) \{([^{}]*)\}'
_FIELD = r"(repeated )?(\w+) (\w+) = (\d+);"
_ENUM_VALUE = r"(\w+) = (\d+);"
_METHOD = r"rpc (\w+)\((\w+)\) returns \((\w+)\);"


class Schema:
    """The messages and services of one .proto file."""

    def __init__(self, path: Path) -> None:
        file = _parse(path)
        self._package = file.package
        # A private pool, so that another copy of the same protocol may be loaded beside ours.
        self._pool = descriptor_pool.DescriptorPool()
        self._pool.Add(file)
        # All are made now and kept, since older runtimes hold a class only weakly.
        messages = self._pool.FindFileByName(file.name).message_types_by_name
        self._classes = {name: message_factory.GetMessageClass(message) for name, message in messages.items()}

    def message(self, name: str) -> Any:
        """The class of the message ``name``."""
        return self._classes[name]

    def stub(self, service: str, channel: grpc.Channel | grpc.aio.Channel) -> Any:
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

    def _methods(self, service: str) -> Iterator[tuple[str, Any, Any]]:
        for method in self._pool.FindServiceByName(f"{self._package}.{service}").methods:
            yield method.name, self.message(method.input_type.name), self.message(method.output_type.name)


def _parse(path: Path) -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name=path.name, syntax="proto3")
    text = " ".join(re.sub(r"//.*", "", path.read_text(encoding="utf-8")).split())
    statements = _statements(_FILE, text)
    enums = {name for _, kind, name, _ in statements if kind == "enum"}
    for package, kind, name, body in statements:
        if package:
            file.package = package
        elif kind == "message":
            _add_fields(file.message_type.add(name=name), body, enums)
        elif kind == "enum":
            values = file.enum_type.add(name=name).value
            for value, number in _statements(_ENUM_VALUE, body):
                values.add(name=value, number=int(number))
        elif kind == "service":
            methods = file.service.add(name=name).method
            for method, request, response in _statements(_METHOD, body):
                methods.add(name=method, input_type=request, output_type=response)
    return file


def _add_fields(message: descriptor_pb2.DescriptorProto, body: str, enums: set[str]) -> None:
    for repeated, kind, name, number in _statements(_FIELD, body):
        label = _FIELD_TYPES.LABEL_REPEATED if repeated else _FIELD_TYPES.LABEL_OPTIONAL
        field = message.field.add(name=name, number=int(number), label=label)
        if kind.islower():
            field.type = _FIELD_TYPES.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = _FIELD_TYPES.TYPE_ENUM if kind in enums else _FIELD_TYPES.TYPE_MESSAGE
            field.type_name = kind


def _statements(pattern: str, text: str) -> list[tuple[str, ...]]:
    if unread := re.sub(pattern, "", text).strip():
        raise ValueError(f"unsupported .proto syntax: {unread!r}")
    return re.findall(pattern, text)
