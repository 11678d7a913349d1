"""A real S3 server on loopback, behind a relay that a test can cut."""

import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import fsspec
import pytest

_SERVICES = ("master", "volume", "filer", "s3")


def options_for(port):
    return {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "key": "test",
        "secret": "test-secret",
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


@contextmanager
def seaweed(folder):
    """Yields the port of a server that has the bucket `runs`."""
    if shutil.which("weed") is None:
        assert not os.environ.get("CI"), "SeaweedFS's `weed` is not on the PATH"
        pytest.skip("needs SeaweedFS")
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: one.getsockname()[1] for name, one in zip(names, held, strict=True)}
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=64", *(f"-{name}={port}" for name, port in ports.items())]
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | keys, stdout=log, stderr=log
        )
    try:
        store, deadline = (
            fsspec.filesystem("s3", **options_for(ports["s3.port"])),
            time.time() + 120,
        )
        while True:
            with suppress(Exception):
                store.makedirs("runs", exist_ok=True)
                store.pipe("runs/ready", b"ready" * 1000)
                break
            assert time.time() < deadline, (folder / "log").read_text()[-2000:]
            time.sleep(0.5)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, until `allowed` more bytes have been sent there."""

    daemon_threads, block_on_close = True, False

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.allowed, self.cuts = port, float("inf"), 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.target)) as server:
            threading.Thread(
                target=self._pass_on, args=(server, client, False), daemon=True
            ).start()
            self._pass_on(client, server, True)

    def _pass_on(self, source, destination, is_counted):
        with suppress(OSError):
            while data := source.recv(8192):
                self.allowed -= len(data) * is_counted
                if is_counted and self.allowed < 0:
                    self.cuts += 1
                    break
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
