"""Sends many scoring requests down one connection without waiting, which costs the driver little."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec

_HEAD = re.compile(rb"HTTP/1.1 (\d+) .*?content-length: (\d+).*?\r\n\r\n", re.DOTALL)


def answers(port, requests, kind=dict):
    """The decoded answers, in order. Any error stops the benchmark."""
    found, received, start = [], b"", 0
    with socket.create_connection(("127.0.0.1", port), timeout=60) as line, ThreadPoolExecutor(1) as sender:
        sender.submit(line.sendall, b"".join(requests))
        while len(found) < len(requests):
            head = _HEAD.match(received, start)
            if head and (end := head.end() + int(head[2])) <= len(received):
                assert head[1] == b"200", received[start:end]
                found.append(msgspec.json.decode(received[head.end() : end], type=kind))
                start = end
            else:
                more = line.recv(1 << 20)
                assert more, "the server closed the connection"
                received, start = received[start:] + more, 0
    return found
