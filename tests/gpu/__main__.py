"""Runs the checks, prints one line for each, and exits with 1 if any failed."""

import argparse
import os
import sys
import textwrap
import time

# Set before torch is imported. The first keeps CUDA unstarted in this process, so that its forks can start it.
os.environ.update(
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
    CUBLAS_WORKSPACE_CONFIG=":4096:8",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
)

import torch

from .checks import CHECKS
from .runner import CheckFailed, find_gpus, run_check


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"the checks to run, by default all: {', '.join(CHECKS)}")
    names = parser.parse_args().names or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"there is no check named {unknown[0]}. Choose from {', '.join(CHECKS)}.")
    if not (gpus := find_gpus()):
        sys.exit(f"These checks need a CUDA GPU, and torch {torch.__version__} in {sys.executable} finds none.")
    print(f"{len(gpus)} x {gpus[0]}, torch {torch.__version__}, Python {sys.version.split()[0]}", flush=True)
    failures = skipped = 0
    for name in names:
        check, started = CHECKS[name], time.monotonic()
        if missing := check.missing():
            print(f"skip {name:24} needs {' and '.join(missing)}", flush=True)
            skipped += 1
            continue
        try:
            verdict, details = "ok", run_check(check, len(gpus))
        except CheckFailed as error:
            verdict, details = "FAIL", str(error)
            failures += 1
        ranks, seconds = check.world_size(len(gpus)), time.monotonic() - started
        print(f"{verdict:4} {name:24} {ranks} on {check.backend} {seconds:5.1f} s", flush=True)
        if details:
            print(textwrap.indent(details.rstrip(), " " * 7), flush=True)
    print(f"{len(names) - failures - skipped} passed, {failures} failed, {skipped} skipped.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
