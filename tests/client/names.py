"""A DNS name whose answer a test sets."""

import socket


class Name:
    """Stands for servers that share a port. It is localhost, so that no query could leave."""

    def __init__(self, monkeypatch, *servers):
        self._port = servers[0].address.rpartition(":")[2]
        self.publish(*servers)
        monkeypatch.setattr(socket, "getaddrinfo", self._answer)

    def __str__(self):
        return f"localhost:{self._port}"

    def publish(self, *servers):
        self._ips = [server.address.rpartition(":")[0] for server in servers]

    def _answer(self, *arguments, **keywords):
        if not self._ips:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, 0)) for ip in self._ips]
