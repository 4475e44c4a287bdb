"""The listening socket, and a uvicorn server with header and shutdown timeouts."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from zoo.errors import ZooError

KEEP_ALIVE_TIMEOUT_SECONDS = 75  # exceeds the usual idle timeout of load balancers, so they close first
HEADER_TIMEOUT_SECONDS = 10  # from a new connection, or from the first byte of a later request
SHUTDOWN_TIMEOUT_SECONDS = 20  # below Kubernetes' default grace period of 30 s


def resolve_address(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    """Return the address family and the socket address of `host`, preferring IPv4 to IPv6."""
    if not 0 <= port < 2**16:
        raise ZooError(f"`port` must be from 0 to 65535, not {port}.")
    try:
        candidates = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ZooError(f"`host={host}` cannot be resolved: {error}") from error
    return min((family, address) for family, *_, address in candidates)


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """Closes a connection whose request headers are incomplete after HEADER_TIMEOUT_SECONDS.

    uvicorn has only a keep-alive timeout, which starts after a response and which any byte cancels.
    """

    header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        """Start the timer unless a request is in progress. It also bounds the unread body of a rejected request."""
        if self.header_timer is None and (self.cycle is None or self.cycle.response_complete):
            self.header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _cancel_header_timer(self) -> None:
        if self.header_timer is not None:
            self.header_timer.cancel()
            self.header_timer = None


class Server(uvicorn.Server):
    """Binds its socket on construction. After a signal, requests have SHUTDOWN_TIMEOUT_SECONDS to finish."""

    def __init__(self, app: Starlette, family: socket.AddressFamily, address: tuple) -> None:
        config = uvicorn.Config(
            app,
            http=HeaderTimeoutProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        try:
            self.socket = socket.create_server(address, family=family, backlog=self.config.backlog)
        except OSError as error:
            raise ZooError(f"{error.strerror}. Choose another `port` or `host`.") from error
        # Accepted sockets inherit this. With Nagle's algorithm, a response body would wait for the headers' ACK.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin a shutdown that exits with status 0. uvicorn's handler would re-raise the signal."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort the connections at the timeout, so that their requests end as on a disconnect.

        uvicorn's `timeout_graceful_shutdown` cancels the tasks, and logs a traceback for each.
        """
        asyncio.get_running_loop().call_later(SHUTDOWN_TIMEOUT_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def run_until_stopped(self) -> None:
        with self.socket:
            self.run([self.socket])
