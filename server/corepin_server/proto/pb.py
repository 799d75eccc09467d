"""Every message and enum of proto/, made at import. Their types are in pb.pyi.

The descriptor pool is private: tritonclient, KServe and MLServer each claim `inference.*` in the default one.
"""

from pathlib import Path
from typing import Any

from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

POOL = DescriptorPool()
_FILES = FileDescriptorSet.FromString(Path(__file__).with_name("descriptors.binpb").read_bytes()).file
for _file in _FILES:
    POOL.AddSerializedFile(_file.SerializeToString())


def _top_level_names() -> dict[str, Any]:
    """What generated modules would define: message classes, enums and their values."""
    names: dict[str, Any] = {}
    for file in (POOL.FindFileByName(proto.name) for proto in _FILES):
        names |= {name: _message_class(message) for name, message in file.message_types_by_name.items()}
        for enum in file.enum_types_by_name.values():
            names |= _enum_names(enum)
    return names


def _message_class(descriptor: Descriptor) -> type[Message]:
    message_class = GetMessageClass(descriptor)
    for nested in descriptor.nested_types:
        setattr(message_class, nested.name, _message_class(nested))
    return message_class


def _enum_names(enum: EnumDescriptor) -> dict[str, Any]:
    return {enum.name: EnumTypeWrapper(enum), **{value.name: value.number for value in enum.values}}


globals().update(_top_level_names())
