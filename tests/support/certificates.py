"""A throwaway authority, with one certificate for a server and one for a client."""

import subprocess
from pathlib import Path

from tests.support.programs import require


def curve(name):
    return ("ec", "-pkeyopt", f"ec_paramgen_curve:{name}")


P256 = curve("prime256v1")


def issue(folder, name, key, *options):
    files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
    command = [require("openssl"), "req", "-x509", "-days", "2", "-nodes", "-newkey", *key]
    subprocess.run([*command, *files, *options], cwd=folder, check=True, capture_output=True)


def write_certificates(folder, *, authority=P256, server=P256):
    """Writes ca.pem, server.pem, server.key, client.pem and client.key. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    issue(folder, "ca", authority)
    leaf = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1"
    issue(folder, "server", server, *leaf, "-addext", names)
    issue(folder, "client", P256, *leaf)
    return folder
