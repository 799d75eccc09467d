"""What should be loaded: sources, folder layouts and configuration files. Nothing here starts a process."""

from corepin_server.repository.downloads import Pacing
from corepin_server.repository.scanning import ModelEntry, ModelVersion, Scan, scan
from corepin_server.repository.settings_file import describe_validation_error
from corepin_server.repository.sources import Source, parse_source, repository_source
from corepin_server.repository.triton.config import TritonConfig
from corepin_server.repository.triton.report import config_json, model_config
from corepin_server.repository.triton.view import View

__all__ = [
    "ModelEntry",
    "ModelVersion",
    "Pacing",
    "Scan",
    "Source",
    "TritonConfig",
    "View",
    "config_json",
    "describe_validation_error",
    "model_config",
    "parse_source",
    "repository_source",
    "scan",
]
