"""Programs that depend on the order of sets, on addresses and lifetimes, and on the errors and types of iterators."""

import collections
import copy
import itertools
import warnings
import weakref

import torch
from torch import nn


def attempt(f, *args):
    """The result of a call, or the name of the error that it raised."""
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__


def case_set_order_after_combining(compile):
    """Features are concatenated in the order of a set of ints that was combined with another."""

    def pick(x, wanted, banned):
        return torch.stack([x[i] for i in (wanted | {40, 3}) - banned])

    f, x = compile(pick), torch.arange(100.0)
    sets = ({8, 16, 1, 64, 33}, {1}), ({9, 17, 25, 2, 99, 32, 64}, {2, 5}), (set(range(0, 100, 7)), set(range(0, 80)))
    return [f(x, *pair) for pair in sets for _ in range(3)]


def case_deque_changed_while_iterating(compile):
    """Changing a deque while iterating over it is an error."""

    def trim(x, history):
        for item in history:
            x = x + item
            if item == 1:
                history.popleft()
        return x

    f = compile(trim)
    return [attempt(f, torch.zeros(2), collections.deque([1, 2, 3])) for _ in range(3)]


def case_itertools_object_outlives_the_call(compile):
    """A module starts an `itertools.cycle` on its first call, and is then deep-copied."""

    class Alternating(nn.Module):
        signs = None

        def forward(self, x):
            if self.signs is None:
                self.signs = itertools.cycle([1.0, -1.0])
            return x * next(self.signs)

    seen = []
    for _ in range(3):
        model = Alternating()
        f = compile(model)
        seen += [f(torch.ones(2)) for _ in range(3)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seen.append(attempt(lambda: copy.deepcopy(model)(torch.ones(2))))
    return seen


def case_weak_cache_forgets_at_once(compile):
    """An entry of a weak cache goes as soon as the program drops its owner."""

    class Owner:
        pass

    def close(x, owners, watch):
        owners.pop()
        return x + (watch() is None)

    f, seen = compile(close), []
    for _ in range(3):
        owners = [Owner()]
        seen.append(f(torch.zeros(2), owners, weakref.ref(owners[0])))
    return seen


def case_parameters_skipped_by_id(compile):
    """A penalty leaves out the parameters whose `id` is in a set that was made beforehand."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    skipped = {id(layer.bias) for layer in model}
    f = compile(lambda: sum(p.square().sum() for p in model.parameters() if id(p) not in skipped))
    return [f() for _ in range(3)]


def case_list_of_layers_changed_in_a_sort_key(compile):
    """Changing a list while it is sorted is an error."""

    def order(x, widths):
        x = x + 1
        widths.sort(key=lambda width: widths.append(1) or -width)
        return x * widths[0]

    f = compile(order)
    return [attempt(f, torch.ones(2), [3, 5, 4]) for _ in range(3)]
