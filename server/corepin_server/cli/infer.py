"""`corepin infer`: a small REST client."""

from __future__ import annotations

import http.client
import json
import os
import ssl
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corepin.errors import CorepinError, InvalidInputError, quote, summarize

if TYPE_CHECKING:
    from corepin.datatype import Array

_BINARY_HEADER = "Inference-Header-Content-Length"


def infer(
    model: Annotated[str, typer.Argument(help="The model's name on the server.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]VALUE...",
            help="A .npy or .json file, JSON text, or - for standard input. JSON is an array, an object of arrays "
            "by input name, or a whole infer request. NAME= may be left out for a model with one input.",
        ),
    ],
    url: Annotated[
        str, typer.Option(envvar="COREPIN_URL", help="The server's REST address.")
    ] = "http://127.0.0.1:8000",
    version: Annotated[int | None, typer.Option(help="The latest by default.")] = None,
    output: Annotated[
        list[str] | None, typer.Option("--output", "-o", help="An output to ask for; repeatable.")
    ] = None,
    parameter: Annotated[
        list[str] | None, typer.Option("--parameter", "-p", metavar="KEY=VALUE", help="Such as schedule=fast.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the outputs to this .npz file instead of printing.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="COREPIN_API_KEY", help="For a server with keys.")] = None,
    tls_ca: Annotated[Path | None, typer.Option(exists=True, help="Trust this CA.")] = None,
) -> None:
    """Send inputs to a running server, and print its answer."""
    path = f"/v2/models/{urllib.parse.quote(model, safe='')}" + (f"/versions/{version}" if version is not None else "")
    server = _Server((url if "://" in url else f"http://{url}").rstrip("/") + path, api_key, tls_ca)
    request, blobs = _build_request(inputs, json.loads(server.call("")[0])["inputs"])
    if output:
        request["outputs"] = [{"name": name} for name in output]
    for key, _, value in (each.partition("=") for each in parameter or ()):
        request.setdefault("parameters", {})[key] = int(value) if value.isdecimal() else value
    if save:
        request.setdefault("parameters", {})["binary_data_output"] = True
        for each in request.get("outputs", ()):
            each.setdefault("parameters", {})["binary_data"] = True
    text = json.dumps(request).encode()
    body, json_length = server.call("/infer", b"".join([text, *blobs]), len(text) if blobs else None)
    if save:
        _save(save, body, json_length or len(body))
    else:
        sys.stdout.buffer.write(body + b"\n")


class _Server:
    def __init__(self, base: str, api_key: str | None, tls_ca: Path | None) -> None:
        self._base, self._tls_ca = base, tls_ca
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def call(self, path: str, body: bytes | None = None, json_length: int | None = None) -> tuple[bytes, int | None]:
        headers = self._headers | ({_BINARY_HEADER: str(json_length)} if json_length else {})
        try:
            context = ssl.create_default_context(cafile=self._tls_ca) if self._base.startswith("https") else None
            with urllib.request.urlopen(
                urllib.request.Request(self._base + path, body, headers), context=context
            ) as reply:
                return reply.read(), int(reply.headers.get(_BINARY_HEADER, 0)) or None
        except urllib.error.HTTPError as refusal:
            try:
                message = json.load(refusal)["error"]
            except (ValueError, KeyError, TypeError):
                message = refusal.reason
            raise CorepinError(f"the server answered {refusal.code}: {message}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = summarize(getattr(error, "reason", error))
            raise CorepinError(
                f"cannot reach {self._base}: {cause}; is --url the REST address of a running server?"
            ) from None


def _build_request(arguments: list[str], specs: list[dict[str, Any]]) -> tuple[dict[str, Any], list[Any]]:
    by_name = {spec["name"]: spec for spec in specs}
    values: dict[str, Any] = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        if name in by_name and text:
            values[name] = _read(text)
            continue
        if text and name.isidentifier() and not Path(argument).exists():
            raise InvalidInputError(f"the model has no input {quote(name)}; it takes {', '.join(by_name)}")
        value = _read(argument)
        if isinstance(value, dict) and "inputs" in value and "inputs" not in by_name:
            return value, []
        if not isinstance(value, dict) and len(specs) != 1:
            raise InvalidInputError(f"the model takes {', '.join(by_name)}; give each as NAME=VALUE")
        values |= value if isinstance(value, dict) else {specs[0]["name"]: value}
    tensors, blobs = [], []
    for name, value in values.items():
        if name not in by_name:
            raise InvalidInputError(f"the model has no input {quote(name)}; it takes {', '.join(by_name)}")
        tensor, blob = _tensor(by_name[name], value)
        tensors.append(tensor)
        blobs += blob
    return {"inputs": tensors}, blobs


def _read(text: str) -> Any:
    import numpy as np

    try:
        if text.lower().endswith((".npy", ".npz")):
            loaded = np.load(text, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        if text == "-":
            return json.loads(sys.stdin.buffer.read())
        is_inline = text.lstrip()[:1] in tuple('[{"-0123456789') and not os.path.isfile(text)
        return json.loads(text if is_inline or text in ("true", "false") else Path(text).read_bytes())
    except OSError as error:
        raise InvalidInputError(f"cannot read {text}: {error.strerror or error}") from None
    except (ValueError, EOFError, RecursionError) as error:
        raise InvalidInputError(f"{quote(text)} is neither JSON nor a NumPy file: {summarize(error)}") from None


def _tensor(spec: dict[str, Any], value: Any) -> tuple[dict[str, Any], list[Any]]:
    """In the model's datatype, and with a batch of one added where the value is a single row."""
    import numpy as np

    from corepin.datatype import DataType, as_bytes_array
    from corepin_server.protocol.raw import does_not_fit, narrowed, to_raw

    name, datatype = spec["name"], DataType[spec["datatype"]]
    array = value if isinstance(value, np.ndarray) else np.array(value, dtype=object)
    shape = [1, *array.shape] if array.ndim == len(spec["shape"]) - 1 else list(array.shape)
    tensor = {"name": name, "datatype": str(datatype), "shape": shape}
    if array is not value:
        return {**tensor, "data": value if shape == list(array.shape) and shape else [value]}, []
    if datatype is DataType.BYTES:
        data = to_raw(as_bytes_array(array))
    elif array.dtype == datatype.dtype:
        data = to_raw(array)
    elif datatype is DataType.BOOL or array.dtype.kind not in "fiub" or not (datatype.is_float or _is_whole(array)):
        raise does_not_fit(name, datatype)
    else:
        data = narrowed(name, array, datatype)
    return {**tensor, "parameters": {"binary_data_size": memoryview(data).nbytes}}, [data]


def _is_whole(array: Array) -> bool:
    import numpy as np

    return bool(np.isfinite(array).all() and (array % 1 == 0).all())


def _save(path: Path, body: bytes, json_length: int) -> None:
    import numpy as np

    from corepin.datatype import DataType
    from corepin_server.protocol.raw import from_raw

    arrays: dict[str, Any] = {}
    at = json_length
    for each in json.loads(body[:json_length])["outputs"]:
        datatype, size = DataType[each["datatype"]], each["parameters"]["binary_data_size"]
        array = from_raw(each["name"], datatype, tuple(each["shape"]), body[at : at + size])
        # An .npz holds neither Python objects, without pickling, nor bfloat16.
        arrays[each["name"]] = array.astype({DataType.BYTES: "S", DataType.BF16: "f4"}.get(datatype, array.dtype))
        at += size
    try:
        np.savez(path, **arrays)
    except OSError as error:
        raise CorepinError(f"cannot write {path}: {error.strerror}") from None
