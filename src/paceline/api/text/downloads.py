"""Fetches what a request's URL names, from the public internet only."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Collection
from typing import Any

import aiohttp
from yarl import URL

from paceline import __version__
from paceline.errors import one_line

SECONDS = 10
_MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": f"paceline/{__version__}", "Accept-Encoding": "identity"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class DownloadError(Exception):
    pass


def is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if carried := address.ipv4_mapped or address.sixtofour or translated:
            address = carried
        elif address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


async def download(url: str, allowed: Collection[str], count: Callable[[int], None]) -> bytes:
    """If any hosts are `allowed`, only they are, wherever they lie. `count` may refuse a size."""
    try:
        async with asyncio.timeout(SECONDS):
            place = URL(url)
            for _ in range(1 + _MAX_REDIRECTS):
                if isinstance(result := await _get(place, allowed, count), bytes):
                    return result
                place = place.join(result)
    except TimeoutError as error:
        raise DownloadError(f"it took over {SECONDS} s") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise DownloadError(one_line(error)) from error
    raise DownloadError(f"it has over {_MAX_REDIRECTS} redirects")


async def _get(url: URL, allowed: Collection[str], count: Callable[[int], None]) -> bytes | URL:
    if url.scheme not in ("http", "https"):
        raise DownloadError("only data, http and https URLs are allowed")
    if allowed and url.host not in allowed:
        raise DownloadError("its host is not one of --allowed-media-domains")
    connector = aiohttp.TCPConnector(socket_factory=None if allowed else _public_socket)
    async with (
        aiohttp.ClientSession(connector=connector, auto_decompress=False) as session,
        session.get(url, headers=_HEADERS, allow_redirects=False) as response,
    ):
        if response.status // 100 == 3 and (location := response.headers.get("Location")):
            return URL(location)
        if response.status != 200:
            raise DownloadError(f"its server answered with the status {response.status}")
        chunks = []
        async for chunk in response.content.iter_any():
            count(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


def _public_socket(found: tuple[Any, ...]) -> socket.socket:
    """It sees the very address that is about to be connected to, whatever led there."""
    family, kind, protocol, _, (host, *_) = found
    if not is_public(host):
        raise PermissionError(
            0, "it leads to a private address, and --allowed-media-domains does not name its host"
        )
    return socket.socket(family, kind, protocol)
