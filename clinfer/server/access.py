"""Who may reach the server. A web page may not, even if its name has been pointed at this machine."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from starlette.datastructures import Headers

from clinfer.server.refusals import RefusalError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


@dataclass(frozen=True)
class Access:
    host: str  # on which the server listens
    key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] = ()  # further names by which clients call it, with * for any text
    origins: Sequence[str] = ()  # of the pages that may call it

    @cached_property
    def _names(self) -> list[str]:
        own = [] if is_loopback(self.host) else [self.host, socket.gethostname()]
        return [name.lower() for name in (*own, *self.hosts)]

    def _is_own(self, host: str) -> bool:
        if not (found := _HOST.fullmatch(host.lower())):
            return False
        if is_loopback(name := found[1] or found[2]) or any(fnmatchcase(name, x) for x in self._names):
            return True
        return not is_loopback(self.host) and _address(name) is not None  # only a name can be repointed

    def check_origin(self, headers: Headers) -> None:
        if len(hosts := headers.getlist("host")) != 1 or not self._is_own(hosts[0]):
            raise RefusalError(403, "the Host header names another server; --allow-host admits a name")
        if not set(headers.getlist("origin")) <= {*self.origins} and "*" not in self.origins:
            raise RefusalError(403, "a web page may not call this server; --allow-origin admits one")

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "the key is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise RefusalError(401, message, code="invalid_api_key")
