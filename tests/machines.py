"""Hosts of `tests.namespaces` that also have names and process ids of their own."""

from typing import NamedTuple

# The last word keeps the shell as process 1, where it reaps orphans.
_BOOT = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && {start} "$@"; exit $?'


class Machine(NamedTuple):
    """To kill a process that `prefix` has started is to kill all that it has started in turn."""

    name: str
    address: str
    prefix: list


def name_hosts(folder, hosts, names, *, is_container=False):
    """In a container, the command itself is process 1."""
    table = folder / "hosts"
    lines = [f"{host.address} {name}\n" for host, name in zip(hosts, names, strict=True)]
    table.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    own = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
    boot = _BOOT.format(start="exec" if is_container else "")
    return [
        Machine(name, host.address, [*host.prefix, *own, boot, "sh", table, name.split(".")[0]])
        for host, name in zip(hosts, names, strict=True)
    ]
