"""`pagewarden`, with a worker that takes the CPU for a GPU."""

import sys

from pagewarden.cli import main
from pagewarden_engine.host import handle

handle.WORKER_COMMAND = [sys.executable, "-m", "tests.gpu.stand_in_worker"]
main()
