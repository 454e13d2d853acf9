"""Serves requests for some minutes among timeouts, weight reloads and forks, and checks every answer.

    python soak.py [--minutes 10] [--threads 3] [--seed 0] [--background]

The main thread's timeouts are signals, and those of the other threads come by `PyThreadState_SetAsyncExc`.
It fails on a wrong answer, a lost or altered exception, a write that counts twice, a crash, a hang, or growing memory.
"""

import argparse
import ctypes
import faulthandler
import gc
import os
import random
import signal
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, deque

os.environ.update(FIRESTEEL_STRICT="1", FIRESTEEL_NO_CACHE="1")

import torch
from torch import nn

import firesteel

WIDTH, MOST_ROWS = 256, 1024
HANG_SECONDS, WARM_ANSWERS = 300, 300
MOST_GROWTH = 48 << 20  # bytes, from the second quarter of the run to the last

tally, failures, done = Counter(), [], threading.Event()


class Deadline(RuntimeError):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, WIDTH)
        self.body = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())])
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens, served):
        x = self.table(tokens)
        served.add_(1)
        return self.norm(x + self.body(x))


def branching(model, tokens, served):
    y = model(tokens, served)
    return y * 1 if y.isfinite().all() else None  # a graph break


class Server:
    """Reloads keep the weights' values, so that each request has one right answer whatever it meets."""

    def __init__(self, background):
        self.model = Model().requires_grad_(False)
        self.answers = self.model(torch.arange(1000), torch.zeros(()))
        whole, broken = (firesteel.compile(each, background=background) for each in (self.model, branching))
        self.replaced = deque(maxlen=64)  # storages that an eager operator may still be reading
        self.routes = [whole, lambda *request: broken(self.model, *request)]

    def request(self, dice, timeout):
        """`timeout(seconds, call)` gives the call's result, or None if it has timed out."""
        tokens = torch.tensor(dice.choices(range(1000), k=round(MOST_ROWS ** dice.random())))
        served, route, is_bad = torch.zeros(()), dice.choice(self.routes), dice.random() < 0.02
        tokens[-1] += 1000 * is_bad
        try:
            answer = timeout(0.02 * dice.random() ** 4 + 1e-5, lambda: route(tokens, served))
        except IndexError:
            check(is_bad and served == 0, "an IndexError came from nowhere, or after a write")
            tally["refused"] += 1
            return
        check(served <= 1, "a write counted twice")
        if answer is not None:
            check(not is_bad and served == 1, "a write or an error was lost")
            check(torch.allclose(answer, self.answers[tokens], atol=1e-4), "an answer is wrong")
        tally["timed out" if answer is None else "answered"] += 1

    def reload(self, dice):
        """First calls and refused ones run eager operators. Of those only a product holds its weight's storage."""
        layer = dice.choice([self.model.table, self.model.norm, *self.model.body[::2]])
        weight = layer.weight
        if type(layer) is not nn.Linear:
            self.replaced.append(weight.data)
        weight.data = weight.data.clone()
        tally["reloads"] += 1

    def fork(self, dice):
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(HANG_SECONDS)
                torch.set_num_threads(1)
                self.request(dice, lambda seconds, call: call())
                if dice.random() < 0.2:
                    check(
                        firesteel.compile(lambda x: x * 2 + 1)(torch.ones(3)).eq(3).all(), "a child's answer is wrong"
                    )
                firesteel.wait()
                os._exit(0 if gc.isenabled() else 2)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        check(code == 0, f"a child ended with {code}")
        tally["forks"] += 1


def check(condition, text):
    if not condition:
        raise AssertionError(text)


def by_signal(seconds, call):
    raised = []

    def expire(number, frame):
        raised.append(True)
        raise Deadline

    signal.signal(signal.SIGALRM, expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            answer = call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
    except Deadline:
        return None
    check(not raised, "a signal's timeout was lost")
    return answer


class Watchdog:
    """Sends timeouts to the thread that makes it."""

    def __init__(self):
        self.target, self.lock, self.armed = threading.get_ident(), threading.Lock(), threading.Semaphore(0)
        self.seconds, self.is_in_call, self.has_sent = 0, False, False
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self):
        while self.armed.acquire():
            time.sleep(self.seconds)
            with self.lock:
                if self.is_in_call and not self.has_sent:
                    self.has_sent = True
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.target), ctypes.py_object(Deadline))

    def __call__(self, seconds, call):
        self.seconds, self.has_sent = seconds, False
        self.armed.release()
        try:
            try:
                self.is_in_call = True
                answer = call()
            finally:
                with self.lock:
                    self.is_in_call = False
                os.sched_yield()  # one that is on its way arrives here
        except Deadline:
            return None
        check(not self.has_sent, "a thread's timeout was lost")
        return answer


def repeat(action):
    try:
        while not done.is_set():
            action()
    except BaseException:
        failures.append(traceback.format_exc())
        done.set()


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def soak(minutes, threads, seed, background):
    torch.manual_seed(seed)
    server, memory, dice = Server(background), [], [random.Random(seed * 100 + each) for each in range(threads + 3)]

    def serve(dice):
        watchdog = Watchdog()
        repeat(lambda: server.request(dice, watchdog if dice.random() < 0.3 else lambda seconds, call: call()))

    def measure():
        if tally["answered"] > WARM_ANSWERS:  # compiling, among timeouts, comes on top of the minutes
            if not memory:
                firesteel.wait()
            memory.append((time.monotonic(), resident_bytes()))
            if memory[-1][0] > memory[0][0] + 60 * minutes:
                done.set()

    def every(seconds, action):
        return lambda: repeat(lambda: done.wait(seconds) or action())

    faulthandler.dump_traceback_later(60 * minutes + HANG_SECONDS, exit=True)
    jobs = [lambda each=each: serve(each) for each in dice[3:]]
    jobs += [every(0.005, lambda: server.reload(dice[1])), every(1, lambda: server.fork(dice[2])), every(0.2, measure)]
    workers = [threading.Thread(target=job) for job in jobs]
    for worker in workers:
        worker.start()
    repeat(lambda: server.request(dice[0], by_signal))
    for worker in workers:
        worker.join()
    firesteel.wait()

    counts, quarter = firesteel.stats(), max(len(memory) // 4, 1)
    print(", ".join(f"{count:,} {name}" for name, count in sorted(tally.items())))
    print(", ".join(f"{counts[name]:,} {name}" for name in ("segments", "kernels", "reruns")))
    check(not failures, "\n".join(failures))
    sizes = [size for _, size in memory]
    early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
    print(f"resident memory: {early / 2**20:.0f} MB in the second quarter, {late / 2**20:.0f} MB in the last")
    check(late - early < MOST_GROWTH, "memory grows")
    check(counts["kernels"] and all(tally[name] for name in ("answered", "timed out", "forks")), "too little was tried")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=3, help="that serve requests, beside the main one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--background", action="store_true", help="compile with background=True")
    faulthandler.enable()
    warnings.simplefilter("error", firesteel.errors.FiresteelWarning)
    sys.unraisablehook = lambda dropped: failures.append(f"{dropped.exc_value!r} was dropped in {dropped.object!r}")
    soak(**vars(parser.parse_args()))
