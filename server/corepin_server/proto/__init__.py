"""The protocol's messages, as `pb.ModelInferRequest`, `pb.ModelConfig`, `pb.TYPE_FP32` and so on."""

from google.protobuf.descriptor import ServiceDescriptor

from corepin_server.proto import pb
from corepin_server.proto.pb import POOL

SERVICE: ServiceDescriptor = POOL.FindServiceByName("inference.GRPCInferenceService")

__all__ = ["POOL", "SERVICE", "pb"]
