"""Takes torch and the network away from a server and its workers."""

_AT_START = """
import sys

def refuse(event, arguments):
    assert event != "socket.connect"
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1"

sys.addaudithook(refuse)
sys.modules["torch"] = None
"""


def without_torch_or_network(folder):
    """Returns the variables to start it with. gRPC listens from C, and is not affected."""
    (folder / "sitecustomize.py").write_text(_AT_START)
    return {"PYTHONPATH": str(folder)}
