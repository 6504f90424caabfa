"""Runs a Python script on a simulated GPU. The processes that it starts have one too."""

import argparse
import os
import sys

from trainboost_devtools.pretend_gpu import Machine, find_problem


def main() -> None:
    parser = argparse.ArgumentParser("python -m trainboost_devtools.pretend_gpu", description=__doc__)
    parser.add_argument("--gpus", type=int, default=Machine.gpus)
    parser.add_argument("--triton", choices=["interpret", "stub", "off"], default=Machine.triton)
    parser.add_argument("--capability", type=int, default=Machine.capability, help="90 is an H100, and 75 a T4")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, default=[], help="a module and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    args = parser.parse_args()
    if not args.module and not args.script:
        parser.error("give a script, or -m and a module")
    if problem := find_problem():
        sys.exit(problem)
    command = [sys.executable, *(["-m", *args.module] if args.module else []), *args.script]
    os.execve(sys.executable, command, {**os.environ, **Machine(args.gpus, args.triton, args.capability).environment()})


if __name__ == "__main__":
    main()
