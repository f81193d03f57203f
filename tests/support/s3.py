"""A real S3 server on loopback, started once for a test run."""

import json
import socket
import sys
import urllib.request
from pathlib import Path

import pytest

from support.hosts import Process, wait_until

WEED = Path(sys.prefix) / "seaweedfs/bin/weed"
SECRET = "a-secret-that-no-log-shows"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The environment that reaches a server with the bucket `runs`."""
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed; `make test` installs it where there is micromamba")
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "user", "credentials": [{"accessKey": "key", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
    flags += [
        f"-s3.config={folder}/s3.json",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=20",
    ]
    flags += ["-master.raftHashicorp", "-volume.minFreeSpace=0"]
    server = Process([str(WEED), "server", *flags, *(f"-{name}={port}" for name, port in ports.items())])

    def make_bucket():
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            request = urllib.request.Request(
                f"http://127.0.0.1:{ports['filer.port']}/buckets/runs/", method="POST"
            )
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status < 300
        except OSError:
            return False

    try:
        wait_until(make_bucket, seconds=90)
        yield {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CA_BUNDLE": "",
        }
    finally:
        server.kill()
        server.wait()
