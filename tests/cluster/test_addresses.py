import errno
import socket

import pytest

import actorcomm as ac
from actorcomm.cluster import listeners
from actorcomm.cluster.addresses import parse_address, parse_host, parse_ports
from actorcomm.cluster.listeners import address_of, listen_for_nodes, listen_for_payloads
from actorcomm.node import NodeOptions
from actorcomm.protocol.joining import Address, NodeTerms


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("lab-0", "lab-0", 29500),
        ("lab-0.example.org:80", "lab-0.example.org", 80),
        ("10.0.0.1:4000", "10.0.0.1", 4000),
        ("::1", "::1", 29500),
        ("fd00::1:4000", "fd00::1:4000", 29500),
        ("[::1]", "::1", 29500),
        ("[fd00::1]:4000", "fd00::1", 4000),
    ],
)
def test_an_address_is_split_at_the_right_colon(text, host, port):
    assert parse_address("--join", text) == (host, port)
    assert parse_address("--join", str(Address(host, port))) == (host, port)


@pytest.mark.parametrize(
    "text",
    ["", "29500", "a:b", "a:", "a:65536", "a..b", "10.0.0", "[::1", "fe80::1%eth0", "tcp://a:1"],
)
@pytest.mark.parametrize("to_listen", [False, True])
def test_a_bad_address_is_refused_with_an_example(text, to_listen):
    with pytest.raises(ac.InvalidArgument, match="--option takes HOST or HOST:PORT, such as"):
        parse_address("--option", text, to_listen=to_listen)


@pytest.mark.parametrize("text", ["0.0.0.0", "[::]:1", ":1", "a:0"])
def test_only_a_listener_may_leave_its_host_or_port_open(text):
    assert parse_address("--listen", text, to_listen=True)
    with pytest.raises(ac.InvalidArgument):
        parse_address("--join", text)


def test_hosts_and_port_ranges():
    assert [parse_host("--advertise", text) for text in ("[::1]", "a")] == ["::1", "a"]
    assert [list(parse_ports("--ports", text)) for text in ("7-9", "7")] == [[7, 8, 9], [7]]
    for text in ("", "a:1", "0.0.0.0"):
        with pytest.raises(ac.InvalidArgument, match="without a port"):
            parse_host("--advertise", text)
    for text in ("9-7", "0-1", "1-65536", "1:2"):
        with pytest.raises(ac.InvalidArgument, match="takes LOW-HIGH"):
            parse_ports("--ports", text)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"min_ranks": 2}, "a --min-ranks above -n is for several nodes"),
        ({"advertise": "a"}, "--advertise is for several nodes"),
        ({"min_ranks": 0}, "--min-ranks must be"),
        ({"terms": NodeTerms(node_timeout=float("nan"))}, "--node-timeout must be"),
        ({"join_timeout": float("inf")}, "--join-timeout is at most"),
    ],
)
def test_options_that_cannot_work_are_refused(options, text):
    with pytest.raises(ac.InvalidArgument, match=text):
        NodeOptions(["true"], 1, **options)


@pytest.fixture
def names(monkeypatch):
    """The only names that can be looked up."""
    known = {}

    def look_up(host, *_, **__):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(0, 0, 0, "", (ip, 0)) for ip in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def without_ipv6(monkeypatch):
    """A host that has only IPv4's loopback and wildcard. No port is opened."""

    def bind(address, backlog=None):
        if address.host not in ("127.0.0.1", "0.0.0.0"):
            raise OSError(errno.EAFNOSUPPORT if ":" in address.host else errno.EADDRNOTAVAIL, "")
        return address

    monkeypatch.setattr(listeners, "_bind", bind)


@pytest.mark.usefixtures("without_ipv6")
def test_where_a_name_makes_a_node_listen(names):
    names |= {"localhost": ["::1", "127.0.0.1"], "lab-0": ["127.0.1.1"], "lab-1": ["fd00::1"]}
    said = []
    assert listen_for_nodes(Address("localhost", 1), None, said.append) == ("127.0.0.1", 1)
    assert listen_for_nodes(Address("", 0), range(5, 9), said.append) == ("0.0.0.0", 5)
    assert listen_for_nodes(Address("lab-0", 1), None, said.append) == ("0.0.0.0", 1)
    assert said == ["lab-0 is 127.0.1.1 on this host, so this node listens on every interface"]
    for host, text in [("lab-1", "this host has no address fd00::1"), ("typo", "cannot look up")]:
        with pytest.raises(ac.InvalidArgument, match=f"{text}.*or 0.0.0.0"):
            listen_for_nodes(Address(host, 1), None, said.append)


@pytest.mark.usefixtures("without_ipv6")
@pytest.mark.parametrize(
    ("advertise", "bound"),
    [
        (None, "127.0.0.1"),
        ("127.0.0.1", "127.0.0.1"),
        ("lab-0", "0.0.0.0"),
        ("10.0.0.1", "0.0.0.0"),
    ],
)
def test_the_payload_port_is_open_where_the_advertised_host_may_lead(advertise, bound):
    assert listen_for_payloads("127.0.0.1", advertise, None) == (bound, 0)


def test_a_port_in_use_is_named():
    with listen_for_payloads("127.0.0.1", None, None) as held:
        address = address_of(held)
        with pytest.raises(ac.InvalidArgument, match=f"port {address.port} is in use.*--listen"):
            listen_for_nodes(address, None, print)
        with pytest.raises(ac.InvalidArgument, match="widen --ports"):
            listen_for_payloads("127.0.0.1", None, range(address.port, address.port + 1))
