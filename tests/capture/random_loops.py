"""Random Python loops over a few tensors that alias, and all that a caller can observe of them."""

import random
import re
import types

import torch

import firesteel

# u and v are any of the tensors a, b and c. `t` counts the turns, and `row` is x[t].
FIRST_VALUES = "w[:2] * 1 | w[2:] * 1 | x[0] * 1 | x[1] + 1 | torch.zeros(2, 4, dtype=x.dtype) | x[0] | out[0] | a"
HEADERS = """
    for t, row in enumerate(x): | for t in range(n):; row = x[t] | for t in reversed(range(n)):; row = x[t]
    for t, row in zip(range(1, n), x.unbind()): | for _ in range(n):; t, row = 1, x[1]
    for t in range(0, n, 2):; row = x[t] | t = -1;while t < n - 1:; t += 1; row = x[t]
"""
PURE = """
    u = v * 0.5 + row | u = (u @ w).tanh() | u = u.sin() + v * 0.25 | u, v = v, u.cos() | u = v | ys.append(u)
    ys.append(u + row) | u = u * 0.5 + t | k += 2; u = u * 0.5 + k | s *= 0.9; u = u * s | u = row | u = v.flip(0)
    box.h = box.h * 0.5 + u | box.calls += 1 | u = box.h | pair = (pair[1] * 0.5, u + 1) | u = pair[0]
    table["h"] = table["h"].sin() + u | u = ys[-1] * 0.5 | u = u.t().contiguous().t() * 0.5 | u = u.detach()
    u = u * 0.5 + len(ys) | u = torch.cat([u, v]).sin()[1:3] | u = u * 0.5 + torch.rand_like(u)
"""
WRITES = """
    out[t] = u | u += row | u = u * 0.5; u[0] = row[1] | u = out[t] | out[t] += out[t - 1] * 0.5 | u.mul_(0.5)
    out[:, 0] *= 0.5 | u.copy_(v * 0.5)
"""
CONTROL = """
    if t == 0: u = u + 1 | if t > 1: u = u * 0.5 | if t == n - 2: break | if t < 2: continue | if t != n - 1: u = -u
    if k > 7: break | u = u * 0.5 + x[t + 2] | with torch.no_grad(): u = u * 0.5 | ys.insert(0, u * 1)
    for _ in range(n): u = u * 0.5 + v | log.append(1) | if u is v: u = u + 1 | ys.pop() | u = x[t : t + 2].sum(0)
"""
AFTERWARDS = """
    pass | pass | pass | u += 1 | u = ys[-1] | u = ys[1] | ys[-1].add_(1) | out += 1 | ys.reverse() | k = u is v
"""
RESULTS = """
    a | b | c | a * b * c | out | torch.stack(ys) | torch.cat([a] + ys[1:], 1) | len(ys) | ys | t | row | k | s | *pair
    table["h"] | sum(ys)
"""
TEMPLATE = """
def program(x, w, box, log):
    n, k, s, out = len(x), 0, 1.0, torch.ones_like(x)
    a = x[0] * 2
    a, b, c = {}, {}, {}
    ys, pair, table = [a * 1], (a, b), dict(h=c)
    {}
        {}
    {}
    return {},
"""


def source_of(seed):
    choose = random.Random(seed)

    def pick(menu):
        line = choose.choice([each.strip() for row in menu.strip().splitlines() for each in row.split("|")])
        names = {"u": choose.choice("abc"), "v": choose.choice("abc")}
        return re.sub(r"\b[uv]\b", lambda found: names[found[0]], line)

    header, _, bindings = pick(HEADERS).replace(";w", "\n    w").partition("; ")
    menus = [PURE] * 5 + choose.choice([[], [WRITES] * 2, [CONTROL] * 2, [WRITES, CONTROL]])
    body = [bindings or "pass", *(pick(choose.choice(menus)) for _ in range(choose.randint(2, 5)))]
    results = ", ".join(["a + b + c", *(pick(RESULTS) for _ in range(3))])
    firsts = [pick(FIRST_VALUES) for _ in "abc"]
    return TEMPLATE.format(*firsts, header, "\n        ".join(body), pick(AFTERWARDS), results)


def observe(program, length, gradients):
    """Return the results and effects, which of them alias, and their gradients with respect to one another."""
    torch.manual_seed(length)
    x, w = torch.randn(length, 2, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64) / 2
    firesteel.mark_dynamic(x, 0)
    box, log = types.SimpleNamespace(h=w[:2] * 3, calls=length), []
    try:
        results = program(x, w.requires_grad_(gradients), box, log)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        if isinstance(error, firesteel.FiresteelError):
            raise
        return [type(error).__name__], [x, box.h, box.calls, len(log)]
    flat = [item for each in results for item in (each if type(each) is list else [each])]
    flat += [x, w, box.h, box.calls, len(log), torch.rand(1)]
    tensors = [each for each in flat if torch.is_tensor(each)]
    memory = [each.untyped_storage().data_ptr() for each in tensors]
    facts = [(list(map(id, tensors)).index(id(each)), memory.index(at)) for each, at in zip(tensors, memory)]
    facts += [(each.requires_grad, each.stride()) for each in tensors]
    if recorded := [each for each in tensors if each.requires_grad]:
        try:
            loss = sum(each.sin().sum() for each in recorded)
            flat += torch.autograd.grad(loss, recorded)
        except RuntimeError:  # a write has changed what eager saved, which compiled code need not have saved
            return None, flat
    return facts, flat


def check(seed, **options):
    source, namespace = source_of(seed), {"torch": torch, "__name__": "random_loop"}
    exec(compile(source, f"<loop {seed}>", "exec"), namespace)
    fast = firesteel.compile(namespace["program"], verify="never", **options)
    for length in (9, 12, 6):
        (want, wanted), (got, found) = (observe(each, length, seed % 2 == 1) for each in (namespace["program"], fast))
        assert want is None or want == got, f"{source}\nat length {length}, {want} became {got}"
        found = found[: len(wanted)] if want is None else found
        torch.testing.assert_close(found, wanted, msg=lambda text: f"{source}\nat length {length}: {text}")
