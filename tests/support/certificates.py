"""A throwaway authority, with one certificate for a server and one for a client."""

import subprocess
from pathlib import Path

from tests.support.programs import require


def write_certificates(folder):
    """Writes ca.pem, server.pem, server.key, client.pem and client.key. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    def issue(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = [require("openssl"), "req", "-x509", "-days", "2", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca")
    leaf = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", *leaf, "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1")
    issue("client", *leaf)
    return folder
