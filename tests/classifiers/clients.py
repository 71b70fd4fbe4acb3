"""One POST, through each HTTP library, that raises for a bad status."""

import asyncio
import importlib
import ssl

from .loopback import PATIENT

# Trusts nobody, and saves loading the system's certificates for every client.
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def post(library, url, *, connect=PATIENT, read=PATIENT):
    return _CLIENTS[library](library, url, connect, read)


def _requests(library, url, connect, read):
    import requests

    response = requests.post(url, data=b"{}", timeout=(connect, read))
    response.raise_for_status()
    return response.json()


def _httpx(library, url, connect, read):
    httpx = importlib.import_module(library)
    timeout = httpx.Timeout(PATIENT, connect=connect, read=read)
    with httpx.Client(timeout=timeout, follow_redirects=True, verify=NO_AUTHORITIES) as client:
        return client.post(url, content=b"{}").raise_for_status().json()


def _aiohttp(library, url, connect, read):
    import aiohttp

    async def call():
        timeout = aiohttp.ClientTimeout(sock_connect=connect, sock_read=read)
        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
        async with (
            aiohttp.ClientSession(timeout=timeout, connector=connector) as session,
            session.post(url, data=b"{}") as response,
        ):
            response.raise_for_status()
            await response.read()
            return await response.json()

    return asyncio.run(call())


def _urllib3(library, url, connect, read):
    import urllib3

    with urllib3.PoolManager(ssl_context=NO_AUTHORITIES) as pool:
        timeout = urllib3.Timeout(connect=connect, read=read)
        return pool.request("POST", url, body=b"{}", timeout=timeout, retries=1)


def _urllib(library, url, connect, read):
    from urllib.request import urlopen

    with urlopen(url, b"{}", timeout=min(connect, read), context=NO_AUTHORITIES) as response:
        return response.read()


_CLIENTS = {
    "requests": _requests,
    "httpx": _httpx,
    "httpx2": _httpx,
    "aiohttp": _aiohttp,
    "urllib3": _urllib3,
    "urllib": _urllib,
}
