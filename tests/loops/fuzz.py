"""Compares random programs with eager for a long time, and prints each one that differs.

    python tests/loops/fuzz.py [--minutes 30] [--seed N]
    python tests/loops/fuzz.py --only N

Inputs lie against pages that cannot be touched, and the gaps in them are compared too. Every other program
is fused as if its tensors were large. One in three runs
in the evaluator, which checks every address, poisons the arena and finds races. A crash costs one program.
"""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import time
import traceback
import warnings

import torch
from random_programs import FAMILIES, Program
from special_values import KINDS

import firesteel

BATCH = 100
SECONDS = 600


def run(seed):
    choose = random.Random(-seed)
    families = choose.choice([FAMILIES, [*FAMILIES[:3], *choose.choices(FAMILIES, k=3)], [*FAMILIES, "loops"]])
    symbolic, gradients = choose.random() < 0.15, choose.choices([0, 1, 2], [80, 13, 7])[0]
    program = Program(seed, families, symbolic, gradients, longest=10 if symbolic else 24, special_calls=len(KINDS))
    try:
        firesteel.reset()
        program.check(evaluated=seed % 3 == 0)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, firesteel.FiresteelError) and error.__cause__ else error
        print(program, *traceback.format_exception(cause, limit=-3), sep="", flush=True)
        return False
    return True


def work(seed, failures, end, deadline):
    while seed.value < end and time.monotonic() < deadline:
        failures.value += not run(seed.value)
        seed.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first program")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", type=int, nargs="+", help="run these programs, in this process")
    options = parser.parse_args()
    os.environ["FIRESTEEL_STRICT"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(options.threads)
    if options.only:
        return not all([run(seed) for seed in options.only])

    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + 60 * options.minutes
    seed, failures = context.RawValue("q", options.seed), context.RawValue("q", 0)
    while time.monotonic() < deadline:
        child = context.Process(target=work, args=(seed, failures, seed.value + BATCH, deadline))
        child.start()
        child.join(SECONDS)
        if child.exitcode != 0:
            print(f"# seed={seed.value} {'hung' if child.exitcode is None else 'crashed'}", flush=True)
            child.kill()
            seed.value, failures.value = seed.value + 1, failures.value + 1
    print(f"{seed.value - options.seed} programs from seed {options.seed}, {failures.value} failed")
    return failures.value > 0


if __name__ == "__main__":
    sys.exit(main())
