"""uvicorn's fast HTTP/1.1 protocol, mended: it keeps every body, and no connection is held for ever."""

import asyncio
import socket

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 64 << 10
_MAX_PIPELINED = 1_000


class HttpProtocol(HttpToolsProtocol):
    """The keep-alive timer starts with the connection, and only a request's whole head stops it.

    The parser takes all that follows an offer to upgrade, such as Java's `Upgrade: h2c`, for another
    protocol, the body included. So such a request is held back, and parsed again without the offer.
    """

    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        seconds = self.timeout_keep_alive
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # for a client that never reads its answers
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as offer:
                data = self._head_without_upgrade() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
            except httptools.HttpParserError:
                self.send_400_response("This is not a valid HTTP/1.1 request.")
                return
        if self._header_bytes > _MAX_HEADER_BYTES:
            self.send_400_response(f"The headers may have at most {_MAX_HEADER_BYTES} bytes.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            self._unset_keepalive_if_required()
            HttpToolsProtocol.on_headers_complete(self)
        elif self.parser.get_method() == b"CONNECT":
            raise httptools.HttpParserError("a tunnel is no offer that can be declined")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_message_complete(self)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"\r\n"])
