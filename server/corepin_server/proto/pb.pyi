from google.protobuf.descriptor_pool import DescriptorPool

from corepin_server.proto._inference import *  # noqa: F403
from corepin_server.proto._model_config import *  # noqa: F403

POOL: DescriptorPool
