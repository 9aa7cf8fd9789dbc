"""The node's Prometheus endpoint. It is imported only by a node that is asked for one."""

from importlib.util import find_spec

from actorcomm.cluster.addresses import resolve
from actorcomm.cluster.listeners import address_of, listen_at
from actorcomm.errors import InvalidArgument, Unavailable, install_command
from actorcomm.node.job import JobRunner
from actorcomm.protocol.joining import Address


def serve_metrics(address: Address, node: str, job: JobRunner) -> Address:
    """On threads of its own, until the process ends. Returns where."""
    if find_spec("prometheus_client") is None:
        raise Unavailable(f"metrics need prometheus-client; run {install_command('metrics')}")
    from actorcomm.node.metrics.collector import NodeCollector
    from actorcomm.node.metrics.server import Server

    try:
        listener = listen_at(address._replace(host=resolve(address.host)[0]))
    except OSError as error:
        raise InvalidArgument(
            f"cannot serve metrics at {address} ({error.strerror}); name an address of this "
            "host and a free port, or port 0 for any"
        ) from None
    Server(listener, NodeCollector(node, job)).start()
    return address_of(listener)
