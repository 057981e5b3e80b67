"""Stands in for `vllm serve`: tells the fake server how it was started, and passes connections on to it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


fake, words = ("127.0.0.1", int(sys.argv[1])), sys.argv[2:]
if "--no-such-flag" in words:
    sys.exit("vllm: error: unrecognized arguments: --no-such-flag")
worker = subprocess.Popen(["sleep", "600"])  # which, like a real one, may outlive its server
start = json.dumps({"words": words, "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}).encode()
with socket.create_connection(fake) as link:
    link.sendall(b"POST /started HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s" % (len(start), start))
    while link.recv(65536):
        pass
options = dict(word.split("=", 1) for word in words if "=" in word)
with socket.create_server((options["--host"], int(options["--port"])), backlog=256) as listener:
    while True:
        client, upstream = listener.accept()[0], socket.create_connection(fake)
        for ends in ((client, upstream), (upstream, client)):
            threading.Thread(target=pump, args=ends, daemon=True).start()
