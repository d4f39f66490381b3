"""A whole client, written from docs/protocol.md with only Python's own library and msgpack."""

import fcntl
import itertools
import mmap
import os
import socket
import struct

import msgpack

HEADER = struct.Struct("<II")
SEALED = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


def frame(message, flags=0):
    body = msgpack.packb(message)
    return HEADER.pack(len(body), flags) + body


def memfd(contents, seals=fcntl.F_SEAL_SHRINK):
    """As a file object, so that `with` closes it."""
    file = os.fdopen(os.memfd_create("wire", os.MFD_ALLOW_SEALING), "r+b", buffering=0)
    file.write(contents)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


class Client:
    def __init__(self, path, greet=True, **hello):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.stream = self.socket.makefile("rb")
        self.ids, self.replies, self.progress = itertools.count(1), {}, []
        if greet:
            self.greeting = self.call("hello", version=1, **hello)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()

    def send(self, type, file=None, **fields):
        """Returns the request's id, without waiting."""
        request = {"type": type, "id": next(self.ids)} | fields
        data = frame(request, flags=1 if file else 0)
        sent = socket.send_fds(self.socket, [data], [file.fileno()]) if file else 0
        self.socket.sendall(data[sent:])
        return request["id"]

    def receive(self):
        """The next message, or None once the daemon has closed the connection."""
        if not (header := self.stream.read(HEADER.size)):
            return None
        return msgpack.unpackb(self.stream.read(HEADER.unpack(header)[0]))

    def wait(self, id):
        while id not in self.replies:
            message = self.receive()
            if message is None:
                raise ConnectionError("the daemon closed the connection")
            if "progress" in message:
                self.progress.append(message["progress"])
            else:
                self.replies[message["id"] or id] = message
        reply = self.replies.pop(id)
        if "error" in reply:
            raise Refused(reply["error"]["code"], reply["error"]["message"])
        return reply

    def call(self, type, file=None, **fields):
        return self.wait(self.send(type, file, **fields))

    def load(self, workload, file=None, **fields):
        return self.call("load", file, workload=msgpack.packb(workload), **fields)["workload"]

    def share(self, values, shape=None):
        """An f32 tensor's handle, and its elements in shared memory."""
        with memfd(struct.pack(f"<{len(values)}f", *values)) as file:
            reply = self.call("tensor_share", file, dtype="f32", shape=shape or [len(values)])
            return reply["tensor"], memoryview(mmap.mmap(file.fileno(), 0)).cast("f")
