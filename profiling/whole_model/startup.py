"""`mirgemm-profile startup`: the time from the start of a process to its first token."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from tempfile import TemporaryDirectory
from time import time

from mirgemm.profiling.errors import ProfilingError


def run(args: Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if name != "run"}
    program = [sys.executable, "-P", "-m", __name__, json.dumps(options, default=str)]
    with TemporaryDirectory() as cache:
        environment = os.environ | {
            "MIRGEMM_CACHE_DIR": cache,
            "MIRGEMM_PLANS": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for case in ["from the bundle"] if args.plans else ["with an empty cache", "with a full cache"]:
            began = time()
            done = subprocess.run(program, env=environment, stdout=subprocess.PIPE, check=False)
            if done.returncode:
                raise ProfilingError(f"{args.model} did not start {case}")
            imported, loaded, answered = json.loads(done.stdout)
            print(
                f"{answered - began:.1f} s to the first token {case}: {imported - began:.1f} to import, "
                f"{loaded - imported:.1f} to load, {answered - loaded:.1f} to generate",
                flush=True,
            )


def _first_token(args: Namespace) -> None:
    """With the defaults of `LLM`. Prints the clock after each part."""
    from mirgemm import SamplingParams
    from mirgemm.profiling.machine import select_device
    from mirgemm.profiling.whole_model.subject import subject_of

    imported = time()
    llm = subject_of(args, args.model).load(select_device(args.device), plans=args.plans)
    loaded = time()
    llm.generate([[0] * 16], SamplingParams(max_tokens=1, temperature=0))
    print(json.dumps([imported, loaded, time()]))


if __name__ == "__main__":
    from mirgemm.profiling.cli import exit_status

    sys.exit(exit_status(lambda: _first_token(Namespace(**json.loads(sys.argv[1])))))
