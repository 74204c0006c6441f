"""Opens an address with the system's certificates, which python.org's Python for macOS ignores."""

import ssl
import urllib.request
from typing import IO

import truststore


def open_url(address: str, timeout_s: float) -> IO[bytes]:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()  # so that SSL_CERT_FILE is honoured
    reply: IO[bytes] = urllib.request.urlopen(address, timeout=timeout_s, context=context)
    return reply
