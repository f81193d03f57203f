"""Prep hosts that start late, die, hang, lie or are locked, and clients that send garbage."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest
import zmq
from support.data import chat, write_records
from support.hosts import corrupt_picture, proto_decode, proto_encode, wait_until
from support.inspecting import tiny_model
from support.programs import ROOT, TRAIN, command, prep, train

pytest_plugins = ["support.host_fixtures"]

QUICK = {"prep_silence": 1}


def test_three_hosts_that_die_hang_and_return(processes, data, expected, tmp_path):
    logs = [tmp_path / f"decoded-{i}" for i in range(3)]
    addresses = [f"ipc://@{tmp_path.name}-{random.random()}" for _ in logs]

    def start(i):
        return processes.host(**data, bind=addresses[i], decode_log=logs[i])

    first, second = start(0), start(1)
    feed = processes.feed(prep=",".join(addresses), **QUICK)
    packs = feed.start(200).steps(25)
    assert logs[0].read_text() and logs[1].read_text()
    first.kill()
    packs += feed.steps(40)
    second.send_signal(signal.SIGSTOP)
    late = start(2)
    packs += feed.steps(40)
    wait_until(lambda: f"{addresses[1]} has not answered" in feed.log)
    late.kill()
    second.send_signal(signal.SIGCONT)
    packs += feed.steps(40)
    second.kill()
    start(0)
    assert packs + feed.steps(55) == expected
    assert "serves train.jsonl" in feed.finish()


def test_a_trainer_changes_only_that_part_of_a_hosts_policy_which_it_names(processes, tmp_path):
    corrupt_picture(tmp_path / "bad.png")
    records = [chat("Hi", "Ho"), *[chat("<image>", "No.", images=["bad.png"])] * 2]
    model = {"model_name_or_path": tiny_model("qwen2-vl")}
    data = write_records(tmp_path / "a.jsonl", records)
    host = processes.host(**model, data_path=data, on_bad_record="skip", max_bad_records=1)
    flags = dict(model, prep=host.address, device="cpu")
    assert "more than 1 bad" in train("eval", **flags, on_bad_record="skip", status=1).stderr
    assert "eval_loss" in train("eval", **flags, max_bad_records=2).stdout


def test_a_quick_restart_loses_no_request(processes, data, expected):
    host = processes.host(**data)
    feed = processes.feed(prep=host.address, prep_silence=600)
    feed.answers()
    host.send_signal(signal.SIGSTOP)
    feed.start(5).answers()
    time.sleep(0.2)
    host.kill()
    host.wait()
    processes.host(**data, bind=host.address)
    assert feed.steps(5) == expected[:14]


def test_a_host_whose_workers_hang_is_passed_over(processes, data, expected, tmp_path):
    """Its workers block on a full pipe, while it still answers for its state."""
    os.mkfifo(tmp_path / "full")
    with open(os.open(tmp_path / "full", os.O_RDWR | os.O_NONBLOCK), "wb") as pipe:
        hosts = [processes.host(**data, decode_log=tmp_path / "full"), processes.host(**data)]
        feed = processes.feed(prep=[host.address for host in hosts], prep_silence=0.5)
        packs = feed.start(200).steps(10)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe.fileno(), b"x")
        assert packs + feed.steps(190) == expected


def test_one_host_serves_several_trainers(processes, data, expected):
    host = processes.host(**data)
    feeds = [processes.feed(prep=host.address).start(200).tell("steps 200") for _ in range(3)]
    feeds[0].send_signal(signal.SIGSTOP)
    assert [feed.answers() for feed in feeds[1:]] == [expected] * 2


def test_with_every_host_gone_the_feed_says_so_and_gives_up(processes, data):
    host = processes.host(**data)
    feed = processes.feed(prep=host.address, prep_timeout=1.5, prep_silence=0.4)
    feed.answers()
    host.stop()
    log = feed.start(1).tell("steps 1").finish(status=1)
    assert "no prep host answers; waiting for up to 1.5s" in log
    assert "no data for 1.5s (--prep_timeout)" in log


def test_a_signal_ends_a_wait(processes, data):
    host = processes.host(**data)
    feed = processes.feed(prep=host.address)
    feed.answers()
    host.stop()
    feed.start(1).tell("steps 1").terminate()
    feed.finish(status=75)


def test_other_data_is_refused_by_name(processes, data, expected):
    right, other = processes.host(**data), processes.host(**data, max_pixels=4000)
    log = processes.feed(prep=f"{right.address},{other.address}").finish(status=1)
    assert "max_pixels is" in log and "4000" in log
    assert "max_pixels is 4000 in the prepared data" in processes.feed(
        prep=other.address, max_pixels=5000
    ).finish(1)
    log = processes.feed(prep=right.address, model_name_or_path=tiny_model("qwen2.5-vl")).finish(status=1)
    assert "the model family is qwen2-vl in the prepared data" in log

    other.send_signal(signal.SIGSTOP)
    feed = processes.feed(prep=f"{right.address},{other.address}")
    packs = feed.start(200).steps(1)
    other.send_signal(signal.SIGCONT)
    wait_until(lambda: f"{other.address} is refused: max_pixels is 4000" in feed.log)
    assert packs + feed.steps(199) == expected


def test_a_host_that_returns_with_other_data_ends_the_run(processes, data):
    host = processes.host(**data)
    feed = processes.feed(prep=host.address)
    feed.answers()
    host.stop()
    processes.host(**data, bind=host.address, max_pixels=4000)
    assert "max_pixels is 4000" in feed.start(1).tell("steps 1").finish(status=1)


def test_addresses_beyond_loopback_need_keys(processes, data):
    """Both are refused before any socket is opened."""
    for address in ("tcp://0.0.0.0:5555", "tcp://*:5555", "tcp://127.0.0.1.invalid:5555"):
        assert "beyond loopback" in prep("serve", bind=address, status=2).stderr
    assert "beyond loopback" in processes.feed(prep="tcp://host.invalid:5555").finish(status=2)
    assert "is not an address" in processes.feed(prep="5555").finish(status=2)
    assert "cannot listen" in prep("serve", bind=processes.host(**data).address, status=1).stderr


def test_keys_admit_only_the_listed_clients(processes, data, expected, tmp_path):
    keys, stranger = tmp_path / "keys", tmp_path / "stranger"
    for folder in (keys, stranger):
        prep("keygen", output_dir=folder)
    assert (keys / "server.secret").stat().st_mode & 0o077 == 0
    assert "never replaced" in prep("keygen", output_dir=keys, status=2).stderr
    shutil.copy(keys / "server.public", stranger)

    host = processes.host(**data, keys=keys)
    prep("keygen", output_dir=tmp_path / "other")
    refused = {
        "allowed_clients lacks this trainer's": processes.feed(prep=host.address, keys=stranger),
        "it has keys": processes.feed(prep=host.address, prep_timeout=2),
        "server.public in --keys": processes.feed(prep=host.address, keys=tmp_path / "other", prep_timeout=1),
        "without --keys": processes.feed(prep=processes.host(**data).address, keys=keys, prep_timeout=2),
    }
    assert processes.feed(prep=host.address, keys=keys).all(steps=5) == expected[:14]
    for cause, feed in refused.items():
        assert cause in feed.finish(status=1)
    assert "allowed_clients lacks its key" in host.stop()

    with (keys / "allowed_clients").open("a") as allowed:
        allowed.write((stranger / "client.public").read_text())
    assert (
        processes.feed(prep=processes.host(**data, keys=keys).address, keys=stranger).all(5) == expected[:14]
    )


def test_keys_of_version_1(processes, data, expected, tmp_path):
    keys = shutil.copytree(ROOT / "tests/fixtures/keys-1", tmp_path / "keys")
    host = processes.host(**data, keys=keys)
    assert processes.feed(prep=host.address, keys=keys).all(steps=5) == expected[:14]
    secret = keys / "client.secret"
    secret.write_text(secret.read_text().replace("vltune keys 1", "vltune keys 2"))
    assert "written by a newer vltune" in processes.feed(prep=host.address, keys=keys).finish(status=1)


def test_garbage_harms_no_other_client(processes, data, expected):
    host = processes.host(**data)
    feed = processes.feed(prep=host.address).start(200).tell("steps 200")
    rng = random.Random(0)
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.rcvtimeo = 0, 10_000
        client.connect(host.address)

        def ask(*frames):
            client.send_multipart(frames)
            return client.recv_multipart()[0]

        assert "wire version 2" in proto_decode("Reply", ask(proto_encode("Request", "version: 2 kind: 1")))
        state = proto_decode("Reply", ask(proto_encode("Request", "version: 1 kind: KIND_STATE")))
        data_id = next(line for line in state.splitlines() if line.startswith("data_id"))
        limits = "max_samples: 9 max_tokens: 999 max_labels: 999 max_patches: 999"
        address = (
            f"address {{ seed: 1 epoch: 1 first_sample: 1 micro_batch: 2 accumulation: 1 ranks: 1 {limits} }}"
        )
        good = proto_encode("Request", f"version: 1 kind: KIND_PACK {data_id} {address}")
        assert "KIND_PACK" in proto_decode("Reply", ask(good))
        assert "not a vltune request" in proto_decode("Reply", ask(good, b"", b"more"))
        for _ in range(300):
            mutant = bytearray(good)
            mutant[rng.randrange(len(good))] = rng.randrange(256)
            ask(mutant)
            ask(rng.randbytes(rng.randrange(40)))
        for _ in range(500):  # and never reads the replies
            client.send(good)
        client.send(bytes(2 << 20))
        with socket.create_connection(("127.0.0.1", int(host.address.rpartition(":")[2]))) as raw:
            raw.sendall(rng.randbytes(1000))
        assert feed.answers() == expected
    assert "refused" in host.stop()


@pytest.mark.parametrize("frame_bytes", [0, 1 << 19])
@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_a_message_that_never_ends_is_cut_off(processes, data, expected, tmp_path, transport, frame_bytes):
    """ZeroMQ sends no part of an unfinished message, so this client speaks its protocol by hand."""
    host = processes.host(**data, bind="tcp://127.0.0.1:*" if transport == "tcp" else f"ipc://{tmp_path}/s")
    feed = processes.feed(prep=host.address).start(5)
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    frames = (
        b"\x03" + frame_bytes.to_bytes(8, "big") + bytes(frame_bytes) if frame_bytes else b"\x01\0" * 9999
    )
    with socket.socket(socket.AF_INET if transport == "tcp" else socket.AF_UNIX) as client:
        place = host.address.partition("://")[2]
        client.connect(("127.0.0.1", int(place.partition(":")[2])) if transport == "tcp" else place)
        client.sendall(greeting + bytes([4, len(ready)]) + ready)
        client.recv(len(greeting) + len(ready), socket.MSG_WAITALL)
        client.settimeout(20)
        with pytest.raises(ConnectionError):
            for _ in range((512 << 20 if frame_bytes else 32 << 20) // len(frames)):
                client.sendall(frames)
    assert feed.steps(5) == expected[:14]
    assert "its sender was cut off" in host.stop()


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_many_requests_of_the_largest_size_are_not_cut_off(processes, data, tmp_path, transport):
    host = processes.host(**data, bind="tcp://127.0.0.1:*" if transport == "tcp" else f"ipc://{tmp_path}/s")
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.rcvtimeo = 0, 10_000
        client.connect(host.address)
        for _ in range(3):
            for _ in range(30):
                client.send(bytes(1 << 20))
            assert all(b"not a vltune request" in client.recv() for _ in range(30))
            time.sleep(0.1)
    assert "cut off" not in host.stop()


@pytest.fixture
def relay(processes, data):
    """Makes a host that passes on a real one's replies, those with pixels through `change`."""
    threads, done = [], threading.Event()
    context = zmq.Context()

    def forward(front, back, change):
        poller = zmq.Poller()
        for end in (front, back):
            poller.register(end, zmq.POLLIN)
        while not done.is_set():
            ready = dict(poller.poll(20))
            if front in ready:
                peer, request = front.recv_multipart()
                back.send(request)
            if back in ready:
                frames = back.recv_multipart()
                front.send_multipart([peer, *(change(frames) if len(frames) > 1 else frames)])

    def start(change):
        front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
        port = front.bind_to_random_port("tcp://127.0.0.1")
        back.connect(processes.host(**data).address)
        threads.append(threading.Thread(target=forward, args=(front, back, change)))
        threads[-1].start()
        return f"tcp://127.0.0.1:{port}"

    yield start
    done.set()
    for thread in threads:
        thread.join()
    context.destroy(linger=0)


def edited(old, new):
    def change(frames):
        return [proto_encode("Reply", proto_decode("Reply", frames[0]).replace(old, new, 1)), *frames[1:]]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frames: [*frames[:-1], frames[-1][:-3]], "lacks pixels"),
        (edited("ids: ", "ids: 99999"), "outside the model's vocabulary"),
        (edited("\\002", "\\000"), "its media do not fill their tokens"),
        (edited("version: 1", "version: 9"), "wire version 9"),
    ],
)
def test_a_wrong_pack_never_reaches_the_trainer(processes, data, relay, change, message):
    feed = processes.feed(prep=relay(change), model_name_or_path=data["model_name_or_path"], **QUICK)
    assert message in feed.start(1, pack=5).tell("steps 1").finish(status=1)


def test_an_io_error_is_tried_again(processes, expected, relay):
    failures = ["a.jpg: cannot read: Input/output error"]

    def fail_once(frames):
        if not failures:
            return frames
        number = next(
            line for line in proto_decode("Reply", frames[0]).splitlines() if line.startswith("id:")
        )
        return [proto_encode("Reply", f'version: 1 {number} status: 4 cause: "{failures.pop()}"')]

    feed = processes.feed(prep=relay(fail_once))
    assert feed.all(steps=5) == expected[:14]
    assert "Input/output error; asking again" in feed.log


def test_a_slow_host_gets_less_to_do(processes, data, expected, relay):
    relayed = []

    def slowly(frames):
        relayed.append(frames)
        time.sleep(0.1)
        return frames

    feed = processes.feed(prep=f"{relay(slowly)},{processes.host(**data).address}")
    assert feed.all(steps=200) == expected
    assert 0 < len(relayed) < len(expected) / 10


def can_make_namespaces():
    probe = ["unshare", "--map-root-user", "--net", "ip", "link", "add", "type", "veth"]
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_make_namespaces(), reason="cannot make network namespaces with a veth pair")
def test_a_cut_link(processes, data, expected, tmp_path):
    """The trainer and two hosts each get a namespace, joined by veth pairs and to nothing else."""
    hold = ["--net", "sh", "-c", "echo; exec cat"]

    def enter(holder):
        return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    def ip(holder, words):
        subprocess.run([*enter(holder), "ip", *words.split()], check=True)

    prep("keygen", output_dir=tmp_path)
    trainer = processes.start(["unshare", "--map-root-user", *hold])
    trainer.stdout.readline()
    hosts = []
    for i in range(2):
        node = processes.start([*enter(trainer), "unshare", *hold])
        node.stdout.readline()
        ip(trainer, f"link add near{i} type veth peer name far{i} netns {node.pid}")
        for holder, link, last in ((trainer, f"near{i}", 1), (node, f"far{i}", 2)):
            ip(holder, f"address add 10.77.{i}.{last}/24 dev {link}")
            ip(holder, f"link set {link} up")
        hosts.append(
            processes.host(before=enter(node), **data, bind=f"tcp://10.77.{i}.2:5555", keys=tmp_path)
        )

    feed = processes.feed(
        before=enter(trainer), prep=[host.address for host in hosts], keys=tmp_path, **QUICK
    )
    packs = feed.start(200).steps(30)
    ip(trainer, "link set near0 down")
    packs += feed.steps(70)
    wait_until(lambda: f"{hosts[0].address} has not answered" in feed.log)
    ip(trainer, "link set near1 down")
    ip(trainer, "link set near0 up")
    assert packs + feed.steps(100) == expected


@pytest.mark.reference
def test_the_source_of_the_packs_never_changes_the_weights(processes, data, tmp_path):
    """There are more steps than the feed pulls ahead."""
    run = {
        "model_name_or_path": data["model_name_or_path"],
        "max_steps": 100,
        "per_device_train_batch_size": 1,
    }
    run |= {"learning_rate": 1e-3, "logging_steps": 1, "threads": 1, "eval_strategy": "no"}

    def weights(name, **flags):
        train(output_dir=tmp_path / name, **{**run, **flags})
        return (tmp_path / name / "model.safetensors").read_bytes()

    from_child = weights("child", **data)
    assert from_child != (data["model_name_or_path"] / "model.safetensors").read_bytes()
    prep("cache", lmdb=tmp_path / "lmdb", **data)
    assert weights("cache", lmdb=tmp_path / "lmdb") == from_child

    hosts = [processes.host(**data), processes.host(**data), processes.host(lmdb=tmp_path / "lmdb")]
    flags = {**run, "prep": [host.address for host in hosts], "prep_silence": 0.5}
    assert weights("hosts", **flags) == from_child

    def start(**more):
        return processes.start(command(TRAIN, device="cpu", output_dir=tmp_path / "faults", **flags, **more))

    trainer = start(prep_timeout=1.5)
    metrics = tmp_path / "faults/metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text())
    hosts[0].send_signal(signal.SIGSTOP)
    for host in hosts[1:]:
        host.kill()
    assert trainer.wait(timeout=30) in (1, 75)
    assert "no prep host answers" in trainer.log
    assert list((tmp_path / "faults").glob("checkpoint-*"))
    trainer = start()
    processes.host(**data, bind=hosts[1].address)
    hosts[0].send_signal(signal.SIGCONT)
    trainer.finish()
    assert (tmp_path / "faults/model.safetensors").read_bytes() == from_child
