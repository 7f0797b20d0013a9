"""`pagewarden`, which logs the scheduler's counts of drafts after every step."""

import json
import os

from pagewarden.cli import main
from pagewarden_engine.scheduling.scheduler import Scheduler

apply = Scheduler.apply


def apply_and_log(scheduler, *arguments):
    apply(scheduler, *arguments)
    totals = scheduler.totals
    line = {"event": "drafts", "made": totals.drafted_tokens, "accepted": totals.accepted_drafts}
    os.write(2, f"{json.dumps(line)}\n".encode())


Scheduler.apply = apply_and_log
main()
