"""Runs the command line as a user would."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

from tests.client.scripted import PATIENCE


def start(address, *arguments, env=None, **settings):
    # A test run that was started in the background would pass on its ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            [sys.executable, "-m", "pagewarden", *arguments],
            env=os.environ | {"PAGEWARDEN_SERVER": address} | (env or {}),
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | settings,
        )
    finally:
        signal.signal(signal.SIGINT, inherited)


def run(address, *arguments, stdin=b"", **settings):
    with start(address, *arguments, **settings) as process:
        stdout, stderr = process.communicate(stdin, PATIENCE)
    return subprocess.CompletedProcess(
        arguments, process.returncode, stdout.decode(), stderr.decode()
    )


def run_on_terminal(address, *arguments, env=None):
    """Returns what stdout and stderr put on the screen."""
    screen, device = pty.openpty()
    shown = b""
    with start(address, *arguments, env=env, stdout=device, stderr=device):
        os.close(device)
        with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    return shown.decode().replace("\r\n", "\n")
