"""The ASGI application: its routes, authorization and request handling."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from zoo.inference import TrainedModel
from zoo.serving.batch_queue import DynamicBatcher, Job
from zoo.serving.forms import FormConverter, read_form
from zoo.serving.metrics import ServerMetrics
from zoo.serving.predictor import Predictor
from zoo.serving.protocol import Limits, PredictRequest, RequestError, RequestParser
from zoo.serving.schema import build_openapi_schema
from zoo.utils.log import logger

BODY_TIMEOUT_SECONDS = 30
DISCONNECT_WATCH_DELAY_SECONDS = 0.01  # a faster request avoids the cost of a task that watches for a disconnect
MAX_BUFFERED_BODIES = 25  # the limit on all buffered bodies, as a multiple of the limit on one
# Prevents DNS rebinding: another site's name can resolve to this machine, but it stays in the Host header.
LOOPBACK_HOST = re.compile(r"(?i)(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; frame-ancestors 'none'"
)
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; it appears only in the metrics


def application(
    model: TrainedModel, token: str | None = None, limits: Limits | None = None, local_only: bool = False
) -> Starlette:
    """Return the server of `zoo serve` as an ASGI application.

    Args:
        model: The model to serve, from `zoo.load`.
        token: The bearer token that clients must send. None disables authentication.
        limits: The limits on request size and queue length. By default those of `zoo serve`.
        local_only: Reject a request unless its Host header is `localhost` or a loopback address.

    Returns:
        A Starlette application. It warms up the model at startup.

    Raises:
        ZooError: Only from constructing `limits`, if one is not positive. An invalid request gets an error response.

    Example:
        >>> app = zoo.serving.application(zoo.load("best.ckpt"), os.environ["ZOO_TOKEN"])
        >>> uvicorn.run(app, port=8000)
    """
    service = PredictionService(model, token, limits or Limits(), local_only)
    page = files("zoo.serving").joinpath("page.html").read_text("utf-8")
    schema = build_openapi_schema(model, service.parser, token is not None)

    async def get_page(request: Request) -> Response:  # requires no token, because it contains no model data
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    async def get_health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def get_schema(request: Request) -> Response:
        service.authorize_request(request)
        return JSONResponse(schema)

    async def get_metrics(request: Request) -> Response:
        service.authorize_request(request)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def warm_up_model(app: Starlette) -> AsyncIterator[None]:
        await service.batcher.warm_up_predictor()
        yield

    routes = [
        Route("/predict", service.handle_request, methods=["POST"]),
        Route("/health", get_health),
        Route("/metrics", get_metrics),
        Route("/openapi.json", get_schema),
        Route("/", get_page),
    ]
    handlers: Any = {RequestError: lambda _, error: build_error_response(error)}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=warm_up_model)


def build_error_response(error: RequestError) -> Response:
    body = json.dumps({"error": str(error), "field": error.field})
    return Response(body, error.status, HEADERS_BY_STATUS.get(error.status), "application/json")


class PredictionService:
    """Handles /predict: authorizes, reads and parses a request, and awaits its predictions."""

    def __init__(self, model: TrainedModel, token: str | None, limits: Limits, local_only: bool) -> None:
        self.token, self.limits, self.local_only = token, limits, local_only
        self.parser = RequestParser(model.data_spec, limits)
        self.form_converter = FormConverter(self.parser, list(model.target_columns))
        self.predictor = Predictor(model, self.parser)
        self.metrics = ServerMetrics(self.predictor)
        self.batcher = DynamicBatcher(self.predictor, self.metrics.batch_sizes.observe)
        self.body_sizes: dict[int, int] = {}  # the bytes received for each request in flight, by `id(request)`
        self.metrics.in_flight.set_function(lambda: len(self.body_sizes))

    def authorize_request(self, request: Request) -> None:
        """Raise RequestError if the Host header or the bearer token is not accepted."""
        if self.local_only and not LOOPBACK_HOST.fullmatch(request.headers.get("host", "localhost")):
            message = "must be localhost or a loopback address. Behind a proxy, serve with a token or --no_token."
            raise RequestError(403, message, "Host")
        if self.token is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(token.encode("latin-1"), self.token.encode())
            if not (is_valid and scheme.lower() == "bearer"):
                raise RequestError(401, "must be 'Bearer' followed by the server's token.", "Authorization")

    async def handle_request(self, request: Request) -> Response:
        """Return the predictions or an error response, and record the status and latency."""
        start_time = time.perf_counter()
        try:
            self.authorize_request(request)
            body = await self._parse_body(request, await self._read_body(request))
            parsed = self.parser.parse_request(body, request.query_params)
            response: Response = JSONResponse(await self._run_prediction(request, parsed))
        except ClientDisconnect:
            response = Response(status_code=CLIENT_CLOSED_REQUEST)
        except RequestError as error:
            response = build_error_response(error)
        except Exception:
            logger.exception("A request failed")
            response = build_error_response(RequestError(500, "Internal server error. See the server's log."))
        finally:
            self.body_sizes.pop(id(request), None)
        self.metrics.record_request(response.status_code, time.perf_counter() - start_time)
        return response

    async def _run_prediction(self, request: Request, parsed: PredictRequest) -> dict[str, Any]:
        """Return the response body, or raise ClientDisconnect once the client disconnects."""
        if not parsed.rows:
            return {"predictions": []}
        job = self.batcher.submit_job(parsed)
        loop = job.future.get_loop()
        timer = loop.call_later(DISCONNECT_WATCH_DELAY_SECONDS, self._start_disconnect_watcher, request, job)
        try:
            predictions = await job.future
        finally:
            timer.cancel()
        body = {"predictions": predictions.rows}
        if parsed.returns_drift_counts:
            body["drift_counts"] = self.predictor.label_drift_counts(predictions.batch_drift_counts)
        return body

    def _start_disconnect_watcher(self, request: Request, job: Job) -> None:
        watcher = asyncio.create_task(self._drop_on_disconnect(request, job))
        job.future.add_done_callback(lambda _: watcher.cancel())

    async def _drop_on_disconnect(self, request: Request, job: Job) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.batcher.drop_job(job, ClientDisconnect())

    async def _read_body(self, request: Request) -> bytes:
        """Return the body, or raise RequestError if it exceeds a size limit, the queue limit or the timeout."""
        max_bytes = self.limits.megabytes * 1e6
        body_too_large = partial(RequestError, 413, f"exceeds the limit of {max_bytes:,.0f} bytes.", "body")
        queue_full = partial(RequestError, 503, "The request queue is full. Retry later.")
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise body_too_large()
        if len(self.body_sizes) >= self.limits.queue:
            raise queue_full()
        self.body_sizes[id(request)] = 0
        chunks = []
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    self.body_sizes[id(request)] += len(chunk)
                    if self.body_sizes[id(request)] > max_bytes:
                        raise body_too_large()
                    if sum(self.body_sizes.values()) > MAX_BUFFERED_BODIES * max_bytes:
                        raise queue_full()
        except TimeoutError as error:
            raise RequestError(408, f"did not arrive within {BODY_TIMEOUT_SECONDS} s.", "body") from error
        return b"".join(chunks)

    async def _parse_body(self, request: Request, body: bytes) -> Any:
        """Return a JSON body, a raw image or a multipart form in the structure of a JSON body."""
        content_type = request.headers.get("content-type", "").lower()
        if content_type.startswith("image/"):
            return {"inputs": [body]}
        if content_type.startswith("multipart/form-data"):
            return self.form_converter.build_body(await read_form(request, body, self.limits.inputs))
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError(400, f"is not valid JSON: {error}", "body") from error
