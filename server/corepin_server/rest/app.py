"""The FastAPI app: every route, and the OpenAPI document."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import orjson
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import corepin
from corepin.errors import CorepinError, InvalidInputError, summarize
from corepin_server.errors import CancelledError
from corepin_server.front import queries
from corepin_server.ipc.mailbox import Data
from corepin_server.protocol.request import check_control_size
from corepin_server.repository import config_json
from corepin_server.rest import openapi
from corepin_server.rest.infer import ExtraHeaders, HttpInfer, Service, error_response
from corepin_server.rest.status import add_status_page

F = TypeVar("F", bound=Callable[..., Any])


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


async def _may_use(request: Request, service: Served) -> None:
    service.access.check_use(request.headers.raw)


async def _may_control(request: Request, service: Served) -> None:
    service.access.check_control(request.headers.raw)


health = APIRouter(tags=["health"])
inference = APIRouter(tags=["inference"])
models = APIRouter(tags=["models"], dependencies=[Depends(_may_use)])
control = APIRouter(tags=["model control"], dependencies=[Depends(_may_control)])


def _json(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))


def _for_model(router: APIRouter, method: str, suffix: str, extra: dict[str, Any] | None = None) -> Callable[[F], F]:
    """Registers a route twice: for the latest version, and for one by number."""

    def register(endpoint: F) -> F:
        numbered = {**(extra or {}), "parameters": [openapi.VERSION_PARAMETER]}
        for path, more in (("", extra), ("/versions/{version}", numbered)):
            router.add_api_route(f"/v2/models/{{name}}{path}{suffix}", endpoint, methods=[method], openapi_extra=more)
        return endpoint

    return register


@health.get("/v2/health/live")
async def live(service: Served) -> Response:
    return _json({"live": True, "ready": service.router.ready})


@health.get("/v2/health/ready")
async def ready(service: Served) -> Response:
    """200 once every model asked for at start can answer; 503 before that, and when stopping."""
    return _json({"live": True, "ready": service.router.ready}, 200 if service.router.ready else 503)


@_for_model(health, "GET", "/ready")
async def model_ready(name: str, request: Request, service: Served) -> Response:
    """503 for a model that is loading or broken, and 404 for one that is unknown."""
    if queries.is_model_ready(service.router, name, _version(request)):
        return _json({"name": name, "ready": True})
    model = service.router.models.get(name)
    status = 503 if model is not None and not model.versions else 404
    return _json({"name": name, "ready": False, "error": "the model is not ready"}, status)


class _Reply(asyncio.Future[Response]):
    def send_response(self, status: int, headers: ExtraHeaders, parts: Sequence[Data]) -> None:
        if not self.done():
            self.set_result(
                Response(b"".join(parts), status, {name.decode(): value.decode() for name, value in headers})
            )


@_for_model(inference, "POST", "/infer", openapi.INFER_OPERATION)
async def infer(name: str, request: Request, service: Served) -> Response:
    """Run the model on the tensors, as JSON or with Triton's binary extension."""
    reply = _Reply()
    call = HttpInfer(service, reply, name, _version(request))
    call.begin(request.headers.raw)
    try:
        async for chunk in request.stream():
            call.feed(chunk)
    except ClientDisconnect:
        call.give_up(CancelledError("the caller has gone"))
    call.finish()
    if not reply.done():
        # Once the body is read, the only message left to receive is that the caller has gone.
        gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        await asyncio.wait([reply, gone], return_when=asyncio.FIRST_COMPLETED)
        if not gone.cancel():
            call.give_up(CancelledError("the caller has gone"))
    return await reply


@models.get("/v2")
@models.get("/v2/", include_in_schema=False)
async def server_metadata() -> Response:
    return _json(queries.server_metadata())


@models.get("/v2/models/stats")
async def all_statistics(service: Served) -> Response:
    return _json(await queries.statistics(service.router, "", ""))


@_for_model(models, "GET", "")
async def model_metadata(name: str, request: Request, service: Served) -> Response:
    return _json(await queries.model_metadata(service.router, name, _version(request)))


@_for_model(models, "GET", "/config")
async def model_configuration(name: str, request: Request, service: Served) -> Response:
    return _json(config_json(await queries.configuration(service.router, name, _version(request))))


@_for_model(models, "GET", "/stats")
async def model_statistics(name: str, request: Request, service: Served) -> Response:
    return _json(await queries.statistics(service.router, name, _version(request)))


@models.get("/v2/corepin/models/{name}/example")
async def example(name: str, service: Served) -> Response:
    """An infer request that fits the model."""
    return _json(await queries.example_request(service.router, name))


@models.get("/v2/corepin/sessions")
async def sessions(service: Served) -> Response:
    """One row a session: its backend and why it won, its cores, and whether it batches."""
    return _json(await service.router.control.sessions())


class _ControlBody(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, Any] = {}


async def _control_body(request: Request) -> _ControlBody:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        check_control_size(len(content))
    try:
        return msgspec.json.decode(content.strip() or b"{}", type=_ControlBody | None) or _ControlBody()
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the body is not the JSON object that this route takes: {summarize(error)}") from None


@models.post("/v2/repository/index")
async def index(request: Request, service: Served) -> Response:
    return _json(await queries.index(service.router, (await _control_body(request)).ready))


@control.post("/v2/repository/models/{name}/load")
async def load(name: str, request: Request, service: Served) -> Response:
    """Load the model, or its changes, beside what is serving. Needs `--model-control-mode explicit`."""
    await queries.load(service.router, name, (await _control_body(request)).parameters)
    return Response()


@control.post("/v2/repository/models/{name}/unload")
async def unload(name: str, service: Served) -> Response:
    await service.router.control.unload(name)
    return Response()


async def _answer_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Response(orjson.dumps({"error": error.detail}), error.status_code, error.headers, "application/json")
    if isinstance(error, ClientDisconnect):
        error = CancelledError("the caller has gone")
    known = (
        error if isinstance(error, CorepinError) else CorepinError("internal error; the server's log has the details")
    )
    status, headers, body = error_response(known)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers})


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="corepin", version=corepin.__version__, redirect_slashes=False, redoc_url=None, openapi_url=None
    )
    app.state.service = service
    for router in (inference, health, models, control):
        app.include_router(router)
    for kind in (CorepinError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    openapi.add_docs(app, service)
    add_status_page(app, service)
    return app
