"""Many launches, each with a rank or the launcher killed or frozen in some phase.

PYTHONPATH=tests python tests/benchmarks/chaos.py [--launches 100] [--seed 0] [--gpu]
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from support.chaos import KILL_SECONDS, REPORT_SECONDS, STALL_SECONDS, cases, run_case
from support.checkpoints import save_tiny


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true", help="two NCCL ranks on card 0")
    arguments = parser.parse_args()
    options = ("--gpus", "0", "--share-gpu", "--max-batch", "1") if arguments.gpu else ("--gpus", "cpu")
    times, failures = defaultdict(list), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_tiny(Path(scratch), "llama")
        for case in cases(arguments.seed, arguments.launches):
            frozen_rank = case.action == "freeze" and case.victim != "launcher"
            try:
                seconds = run_case(folder, case, options)
                assert seconds <= (STALL_SECONDS + REPORT_SECONDS if frozen_rank else KILL_SECONDS), f"{seconds:.1f} s"
                times[f"{case.action} {'the launcher' if case.victim == 'launcher' else 'a rank'}"].append(seconds)
            except AssertionError as error:
                failures += 1
                print(f"FAILED {case}: {error}", flush=True)
    for kind, seconds in sorted(times.items()):
        print(f"{kind}: {len(seconds)} launches, at most {max(seconds):.2f} s")
    print(
        f"{arguments.launches - failures} of {arguments.launches} ended rightly, with a deadline of {STALL_SECONDS} s"
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
