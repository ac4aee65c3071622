"""A certificate for loopback from an authority of the tests' own, and a server that uses it."""

import ssl
from contextlib import asynccontextmanager

import trustme

from headrace.api.app import listening
from headrace.api.connections import Connections
from headrace.api.served_model import ServedModel
from headrace.api.tls import load_context


class Certificate:
    def __init__(self, folder):
        authority = trustme.CA()
        issued = authority.create_child_ca().issue_cert("127.0.0.1", "localhost")
        self.file, self.key_file = folder / "cert.pem", folder / "key.pem"
        self.authority_file = folder / "authority.pem"
        self.file.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(self.key_file)
        authority.cert_pem.write_to_path(self.authority_file)
        self.client_context = ssl.create_default_context(cafile=self.authority_file)

    @asynccontextmanager
    async def serving(self, engine, limits=None):
        """Gives the URL, and the server's connections."""
        served = ServedModel(engine.model, limits=limits)
        served.attach(engine)
        connections = Connections(served.limits, load_context(str(self.file), str(self.key_file)))
        async with listening(served, "127.0.0.1", 0, connections=connections) as url:
            yield url, connections
