"""`pagewarden` over the stand-in worker, which gets the first two arguments."""

import sys

from pagewarden.cli import main
from pagewarden_engine.host import handle

if __name__ == "__main__":
    handle.WORKER_COMMAND = [sys.executable, "-m", "benchmarks.streams.stand_in", *sys.argv[1:3]]
    del sys.argv[1:3]
    main()
