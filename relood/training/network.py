"""Selection of the network interface that Gloo listens on.

Gloo binds to the address of the host name, which Debian and Ubuntu map to loopback, where no other node can connect.
"""

import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("20s4s16x")  # the name with the sockaddr_in's family and port, then its address
_DISCARD_PORT = 9


def select_gloo_interface(all_gather: Callable[[str], list[str]]) -> None:
    """Set GLOO_SOCKET_IFNAME, if it is unset, to the interface that reaches the job's other nodes.

    Every rank must call this. The main node's route to itself is loopback, so it uses its route to another node.
    """
    address = find_source_address(os.environ.get("MASTER_ADDR", "localhost"))
    remote_addresses = [remote for remote in all_gather(address) if remote]
    if remote_addresses and not os.environ.get("GLOO_SOCKET_IFNAME"):
        address = address or find_source_address(remote_addresses[0])
        if address and (name := find_interface_name(address)):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def find_source_address(host: str) -> str:
    """Return this machine's address on the route to `host`, or "" if `host` is this machine or has no route."""
    with suppress(socket.gaierror):
        for family, socket_type, _, _, destination in socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, socket_type) as connection:
                connection.connect(destination)  # for UDP this looks up the route and sends nothing
                source = connection.getsockname()[0]
                return "" if source == destination[0] or ipaddress.ip_address(source).is_loopback else source
    return ""


def find_interface_name(address: str) -> str | None:
    """Return the Linux interface that has `address`. Only its first IPv4 address, which Gloo binds, is compared."""
    if sys.platform != "linux":
        return None
    import fcntl

    parsed = ipaddress.ip_address(address)
    if parsed.version == 6:
        rows = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
        return next((row[-1] for row in rows if row[0] == parsed.packed.hex()), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # the interface has no IPv4 address
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, _IFREQ.pack(name.encode(), b""))
                if _IFREQ.unpack(reply)[1] == parsed.packed:
                    return name
    return None
