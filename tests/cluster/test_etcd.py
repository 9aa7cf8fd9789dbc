"""The job's record in a real etcd, and the ways to reach it."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from actorcomm.cluster.addresses import place_toward
from actorcomm.cluster.etcd import meeting, register
from actorcomm.cluster.etcd.meeting import Meeting, Vacancy
from actorcomm.cluster.etcd.register import Record, Register
from actorcomm.cluster.etcd.url import parse_url
from actorcomm.cluster.secret import Keys
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.epochs import Epoch, Seat
from actorcomm.protocol.joining import Address

KEYS = Keys("open sesame")
PASSWORD = "hunter2:\N{KEY}"


def epoch(number, token="a", port=1):
    return Epoch(number, (Seat(0, token, Address("127.0.0.1", port)),), 1)


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:

        def open_register(url, keys=KEYS):
            made = Register(parse_url("--join", [url]), keys)
            stack.callback(made.key.close)
            return made

        yield open_register


def test_a_url_names_endpoints_and_a_job():
    url = parse_url("--join", ["etcds://db-0,[fd00::1]:4000,10.0.0.1:1/team/run-7"])
    assert url == ((("db-0", 2379), ("fd00::1", 4000), ("10.0.0.1", 1)), "team/run-7", True)
    assert parse_url("--join", [str(url)]) == url
    assert parse_url("--join", ["db-0:2379"]) is None


@pytest.mark.parametrize(
    "texts",
    [
        ["etcd://db"],
        ["etcd://db/"],
        ["etcd:///job"],
        ["etcd://db,/job"],
        ["etcd://db:70000/job"],
        ["etcd://db/a b"],
        ["http://db/job"],
        ["etcd://db/a", "etcd://db/b"],
        ["etcd://me:hunter2@db/job"],
    ],
)
def test_a_bad_url_is_refused(texts):
    with pytest.raises(InvalidArgument, match="--join takes") as caught:
        parse_url("--join", texts)
    assert "hunter2" not in str(caught.value)


def test_a_host_that_finds_etcd_at_its_own_name_gives_that_name():
    assert place_toward("lab-0", "127.0.1.1") == ("0.0.0.0", "lab-0")
    assert place_toward("localhost", "127.0.0.1") == ("127.0.0.1", "127.0.0.1")


def test_the_client_is_loaded_only_on_demand_and_its_absence_is_explained(tmp_path):
    (tmp_path / "etcd3gw.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "actorcomm", "run", "--join", "etcd://127.0.0.1:1/a", __file__]
    path = {"PYTHONPATH": f"{tmp_path}:{os.getcwd()}"}
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 2
    [line] = (done.stdout + done.stderr).splitlines()
    assert "pip install '.[etcd]'" in line


async def test_etcd_takes_one_epoch_of_each_number(etcd, opened):
    server, silent = etcd(), etcd()
    silent.send_signal(signal.SIGSTOP)
    urls = silent.url(), f"etcd://{silent.address},{server.address}/none"
    reads = asyncio.gather(*(opened(url).read() for url in urls), return_exceptions=True)
    rivals = [opened(server.url()) for _ in range(4)]
    first = rivals[0]
    assert await first.arbitrate("job", Offer(epoch(1))) is None
    assert await first.arbitrate("job", Offer(epoch(1), restores=True)) == epoch(1)
    for number in range(2, 6):
        offers = [Offer(epoch(number, token)) for token in "abcd"]
        calls = (each.arbitrate("job", offer) for each, offer in zip(rivals, offers, strict=True))
        [winner] = set(await asyncio.gather(*calls))
        assert Offer(winner) in offers
    assert await first.arbitrate("job", Offer(epoch(2), restores=True)) == winner
    with pytest.raises(Disconnected, match="belongs to another job"):
        await first.arbitrate("other", Offer(epoch(9)))

    # The largest record that it sends fits, twice in one request.
    for number in (6, 7):
        large = epoch(number, os.urandom(register.MAX_RECORD_BYTES * 5 // 6).hex())
        assert await first.arbitrate("job", Offer(large)) == large
    with pytest.raises(Disconnected, match="etcd takes 716800"):
        await first.arbitrate("job", Offer(epoch(8, os.urandom(800_000).hex())))

    alone, both = await reads
    assert str(alone) == f"cannot use etcd at {silent.address}: it did not answer"
    assert both is None

    await first.remove("other")
    assert len(server.contents()) == 1
    await first.remove("job")
    assert server.contents() == {}


async def test_only_a_signed_record_of_a_dead_job_makes_way(etcd, opened, jobs, monkeypatch):
    monkeypatch.setattr(meeting, "DOUBT_S", 0.5)
    server, said = etcd(), []
    ours, record = opened(server.url()), Record("job", epoch(0, port=jobs.reserve_port()))

    def meet(timeout=30):
        return Meeting(opened(server.url()), KEYS, said.append, timeout, expects_job=False)

    others = [Record(name, record.epoch) for name in "abc"]
    assert await meet().find() == Vacancy(None)
    assert await meet().claim(Vacancy(None), record)
    assert await meet().claim(Vacancy(None), record)  # as after an answer that was lost
    assert not await meet().claim(Vacancy(None), others[0])

    data = server.contents()["/actorcomm/job"]
    with pytest.raises(Disconnected, match="another secret"):
        await opened(server.url(), Keys("barley")).read()
    for value in (data, data[:-1], b""):
        server.post("kv/put", key=encoded(b"/actorcomm/copy"), value=encoded(value))
        with pytest.raises(Disconnected, match="not by actorcomm"):
            await opened(server.url("copy")).read()
    with monkeypatch.context() as patch:
        patch.setattr(register, "_VERSION", b"next")
        with pytest.raises(InvalidArgument, match="another version"):
            await ours.read()

    # Its port is closed, as behind a firewall that rejects, but the job objects.
    async def read_and_object():
        reading = await ours.read()
        await ours.arbitrate("job", Offer(record.epoch))
        return reading

    monkeypatch.setattr(meeting, "FIRST_NOTICE_S", 0)
    search = meet(timeout=1.6)
    search._register.read = read_and_object
    with pytest.raises(Disconnected):
        await search.find()
    assert any("the job is running, but" in line for line in said)

    vacancies = await asyncio.gather(*(meet().find() for _ in others))
    claims = await asyncio.gather(*map(meet().claim, vacancies, others))
    assert sorted(claims) == [False, False, True]


def write_certificate(path, field=x509.NameOID.ORGANIZATION_NAME):
    """It is its own authority, for both ends."""
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(field, path.stem)])
    day, loopback = datetime.timedelta(1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, private.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(private, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(certificate.public_bytes(pem))
    key_path = path.with_suffix(".key")
    key_path.write_bytes(private.private_bytes(pem, form, serialization.NoEncryption()))
    return str(path), str(key_path)


async def test_tls_and_a_password(etcd, opened, tmp_path, monkeypatch):
    server = etcd()
    for user in ("root", "trainer"):
        server.post("auth/role/add", name=user)
        server.post("auth/user/add", name=user, password=PASSWORD)
        server.post("auth/user/grant", user=user, role=user)
    right = {"permType": "READWRITE", "key": encoded(b"/actorcomm/job")}
    server.post("auth/role/grant", name="trainer", perm=right)
    server.post("auth/enable")
    server.kill()
    pem, pem_key = write_certificate(tmp_path / "ours.pem")
    other, other_key = write_certificate(tmp_path / "other.pem")
    named, named_key = write_certificate(tmp_path / "trainer.pem", x509.NameOID.COMMON_NAME)
    (trusted := tmp_path / "both.pem").write_text(Path(pem).read_text() + Path(named).read_text())
    server.flags = ["--cert-file", pem, "--key-file", pem_key, "--trusted-ca-file", trusted]
    server.flags.append("--client-cert-auth")
    server.start()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", other)  # It must not count.

    def connect(url=None, **changes):
        given = {"CACERT": pem, "CERT": pem, "KEY": pem_key}
        given |= {"USER": "trainer", "PASSWORD": PASSWORD}
        for name, value in (given | changes).items():
            monkeypatch.setenv(f"ETCDCTL_{name}", value)
        return opened(url or server.url())

    no_files = {"CACERT": "", "CERT": "", "KEY": ""}
    mistakes = [
        ({"PASSWORD": "hunter2"}, InvalidArgument, "denies access .*authentication failed"),
        ({"USER": "", "PASSWORD": ""}, InvalidArgument, "denies access .* set ETCDCTL_USER"),
        ({"url": server.url("theirs")}, InvalidArgument, "permission denied.*/actorcomm/theirs"),
        ({"CERT": named, "KEY": named_key}, InvalidArgument, "no certificate with a common name"),
        ({"PASSWORD": ""}, InvalidArgument, "set both ETCDCTL_USER and"),
        ({"KEY": ""}, InvalidArgument, "set both ETCDCTL_CERT and"),
        ({"KEY": other_key}, InvalidArgument, "cannot load ETCDCTL_CERT and ETCDCTL_KEY"),
        ({"CACERT": f"{pem}x"}, InvalidArgument, "cannot load ETCDCTL_CACERT.*No such file"),
        ({"CACERT": other}, Disconnected, "certificate verify failed"),
        ({"url": f"etcds://{server.address}/job", **no_files}, Disconnected, "verify failed"),
        ({"CERT": other, "KEY": other_key}, Disconnected, "cannot use etcd"),
        (no_files, Disconnected, "cannot use etcd"),
    ]
    for changes, kind, words in mistakes:
        with pytest.raises(kind, match=words) as caught:
            await connect(**changes).read()
        assert "hunter2" not in str(caught.value)

    ours = connect(USER=f"trainer:{PASSWORD}", PASSWORD="")
    assert await ours.swap(None, Record("job", epoch(0)))
    server.kill()
    server.start()  # It has forgotten the login.
    assert await ours.arbitrate("job", Offer(epoch(1))) == epoch(1)
    server.kill()
    server.start(wipe=True)  # And now its users. It may hang on the old token, once.
    with contextlib.suppress(Disconnected):
        await ours.read()
    assert await ours.read() is None
