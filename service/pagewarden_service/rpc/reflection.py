"""Server reflection that keeps the contract's comments, for `grpcurl describe`."""

from collections.abc import AsyncIterator, Iterable
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse


class Reflection:
    def __init__(self, service_names: Iterable[str]) -> None:
        self._library: Any = reflection.aio.ReflectionServicer(
            [*service_names, reflection.SERVICE_NAME]
        )
        # Generated Python drops the comments, so `make protos` saves the whole descriptor too.
        saved = (files("pagewarden.v1") / "inference.binpb").read_bytes()
        self._commented = {
            file.name: file.SerializeToString() for file in FileDescriptorSet.FromString(saved).file
        }

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[ServerReflectionRequest], context: object
    ) -> AsyncIterator[ServerReflectionResponse]:
        async for response in self._library.ServerReflectionInfo(requests, context):
            descriptors = response.file_descriptor_response.file_descriptor_proto
            for index, data in enumerate(descriptors):
                name = FileDescriptorProto.FromString(data).name
                descriptors[index] = self._commented.get(name, data)
            yield response
