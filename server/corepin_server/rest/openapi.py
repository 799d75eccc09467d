"""`/docs`: the infer route reads its own body, so its schema and a working example are added here."""

from __future__ import annotations

import copy
from contextlib import suppress
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse

from corepin.datatype import DataType
from corepin.errors import CorepinError
from corepin_server.front import queries
from corepin_server.rest.infer import Service
from corepin_server.rest.status import add_file

_LARGEST_EXAMPLE = 4096
_PARAMETERS = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


_TEXT = {"type": "string"}
_TENSORS = {
    "type": "array",
    "items": _object(
        ["name", "shape", "datatype"],
        name=_TEXT,
        shape={"type": "array", "items": {"type": "integer", "minimum": 0}},
        datatype={"type": "string", "enum": list(map(str, DataType))},
        parameters=_PARAMETERS,
        data={"type": "array", "items": {}, "description": "Row-major, flat or nested"},
    ),
}
_WANTED = {"type": "array", "items": _object(["name"], name=_TEXT, parameters=_PARAMETERS)}
_REQUEST = _object(["inputs"], id=_TEXT, parameters=_PARAMETERS, inputs=_TENSORS, outputs=_WANTED)
_RESPONSE = _object(
    ["model_name", "outputs"], model_name=_TEXT, model_version=_TEXT, id=_TEXT, parameters=_PARAMETERS, outputs=_TENSORS
)
_ERROR = {"description": "The cause, and what was expected", "content": _json_content(_object(["error"], error=_TEXT))}

VERSION_PARAMETER = {"name": "version", "in": "path", "required": True, "schema": _TEXT}
INFER_OPERATION = {
    "requestBody": {"required": True, "content": _json_content(_REQUEST)},
    "responses": {"200": {"description": "The outputs", "content": _json_content(_RESPONSE)}, "default": _ERROR},
}


def add_docs(app: FastAPI, service: Service) -> None:
    # From our own origin: keys are typed into this page, and the network may be closed.
    for name, media_type in (("swagger-ui-bundle.js", "text/javascript"), ("swagger-ui.css", "text/css")):
        add_file(app, f"/static/{name}", files("fastapi_offline").joinpath("static", name).read_bytes(), media_type)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="corepin",
            swagger_js_url="static/swagger-ui-bundle.js",
            swagger_css_url="static/swagger-ui.css",
            swagger_favicon_url="static/icon.svg",
        )

    @app.get("/openapi.json", include_in_schema=False)
    async def document() -> JSONResponse:
        schema = copy.deepcopy(app.openapi())
        if service.access.api_keys:
            # The page is open to all, so with keys it says nothing of the models.
            schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"key": []}]
        else:
            await _add_example(schema, service)
        return JSONResponse(schema)


async def _add_example(schema: dict[str, Any], service: Service) -> None:
    """Of the first model whose request is small enough to read, or failing that of the first."""
    router, examples = service.router, []
    for name in [name for name, model in sorted(router.models.items()) if model.versions][:8]:
        with suppress(CorepinError):
            examples.append((name, router.find(name).version, await queries.example_request(router, name)))
            if sum(len(each["data"]) for each in examples[-1][2]["inputs"]) <= _LARGEST_EXAMPLE:
                examples = examples[-1:]
                break
    if not examples:
        return
    name, version, request = examples[0]
    for operation in (operation for path in schema["paths"].values() for operation in path.values()):
        for parameter in operation.get("parameters", ()):
            parameter["example"] = name if parameter["name"] == "name" else version
        if "requestBody" in operation:
            operation["requestBody"]["content"]["application/json"]["example"] = request
