"""Elements that eager does not write may be another thread's, or may not be writable at all."""

import os
import tempfile
import threading
import warnings

import numpy as np
import torch


def case_threads_write_their_own_cache_slots(compile):
    """Four threads each write their own slots of one paged cache, through a flat view, and no slot is lost."""
    cache, w, x = torch.zeros(8, 4, 256), torch.randn(256, 256) / 20, torch.randn(256, 256)

    def decode(slots):
        cache.view(-1, 256)[slots] = x[:1]
        return ((x + cache.view(-1, 256)[slots]) @ w).tanh() @ w

    def serve(thread):
        start.wait()
        for turn in range(3):
            f(torch.tensor([3 * thread + turn]))

    f, start, seen = compile(decode), threading.Barrier(4), []
    for slot in range(3):
        f(torch.tensor([slot]))
    for _ in range(3):
        cache.zero_()
        threads = [threading.Thread(target=serve, args=(thread,)) for thread in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        seen.append(int(cache.ne(0).any(-1).sum()))
    return seen


def case_read_only_map_with_empty_mask(compile):
    """A read-only memory map is cleaned with a mask that selects nothing, so nothing is written."""
    # Windows cannot remove a file while it is mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        np.save(path := os.path.join(folder, "data.npy"), np.ones((64, 64), np.float32))
        data = torch.from_numpy(np.load(path, mmap_mode="r"))

        def clean(x):
            x[x.isnan()] = 0
            return x.sum(1)

        f = compile(clean)
        return [f(data) for _ in range(3)]
