"""Reaching a bucket: its address, and the environment variables that say how."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corepin.errors import LoadError, quote
from corepin_server.repository.weights import inside

if TYPE_CHECKING:
    from obstore.store import S3Store

# Triton writes a private endpoint in front of the bucket.
_LOCATION = re.compile(r"s3://(?:(https?://)?([\w.-]+:\d+)/)?(\w[\w.-]*)(?:/+(.*))?", re.IGNORECASE)
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT")
_NO = ("0", "false")


@dataclass(frozen=True)
class S3Location:
    bucket: str
    prefix: str
    endpoint: str | None
    # The repr names the copy in the cache, which is the same however the endpoint was given.
    endpoint_is_written: bool = field(default=False, repr=False, compare=False)


def parse_s3_location(text: str, environment: Mapping[str, str]) -> S3Location:
    parts = _LOCATION.fullmatch(text)
    if parts is None or (parts[4] and not inside(parts[4])):
        raise LoadError(f"{quote(text)} is not an S3 address: expected s3://BUCKET/PREFIX")
    endpoint = next((environment[name] for name in _ENDPOINT_VARIABLES if environment.get(name)), None)
    if parts[2]:
        endpoint = f"{parts[1] or 'http://'}{parts[2]}"
    elif endpoint and "://" not in endpoint:
        endpoint = f"{'http' if environment.get('S3_USE_HTTPS', '').lower() in _NO else 'https'}://{endpoint}"
    return S3Location(parts[3], inside(parts[4] or "") or "", endpoint and endpoint.rstrip("/"), bool(parts[2]))


def open_store(location: S3Location, environment: Mapping[str, str]) -> S3Store:
    """obstore reads credentials and region from the AWS_* variables itself; these are the ones that it does not."""
    from obstore.store import S3Store

    config: Any = {}
    # `timeout` covers a whole download, and its default of 30 s is too short for a large model.
    client: Any = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=30)}
    if location.endpoint:
        # obstore fills both from the environment, and prefers the second.
        config["endpoint"] = config["aws_endpoint_url_s3"] = location.endpoint
        client["allow_http"] = location.endpoint.lower().startswith("http://")
    if location.endpoint_is_written:
        # Either would take the bucket out of the path, where the address puts it.
        config["virtual_hosted_style_request"] = config["s3_express"] = False
    if environment.get("awsAnonymousCredential", "").lower() == "true":
        config["skip_signature"] = True
    if environment.get("S3_VERIFY_SSL", "").lower() in _NO:
        client["allow_invalid_certificates"] = True
    if bundle := environment.get("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(bundle).read_bytes()
    return S3Store(location.bucket, config=config, client_options=client, retry_config={"max_retries": 3})
