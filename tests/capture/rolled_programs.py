"""Loops as people write them. Each takes a sequence `x` of shape [length, 2, 4] and a weight `w` of shape [4, 4]."""

import collections
import dataclasses
import functools
import math

import torch
import torch.nn.functional as F

ROLLED, UNROLLED = {}, {}


def rolled(program):
    ROLLED[program.__name__] = program
    return program


def unrolled(reason):
    def register(program):
        UNROLLED[program.__name__] = program, reason
        return program

    return register


# Iterables


@rolled
def over_a_range(x, w):
    h = torch.zeros_like(x[0])
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t])
    return h


@rolled
def without_the_index(x, w):
    a, b = x[0] + w[0], x[1] + w[1]
    for _ in range(x.shape[0]):
        a, b = a + 0.1 * b, b - 0.1 * a.sin()
    return a * b


@rolled
def over_a_tensor(x, w):
    h = c = torch.zeros_like(x[0])
    for row in x:
        i, f = (row + h @ w).repeat(1, 2).chunk(2, -1)
        c = f.sigmoid() * c + i.tanh()
        h = c.tanh()
    return h, c


@rolled
def backwards_with_a_step(x, w):
    h = w[:2] * 1
    for t in range(len(x) - 1, -1, -2):
        h = h * 0.5 + x[t]
    for t in reversed(range(1, len(x))):
        h = h * 0.5 + x[t] - x[t - 1]
    return h


@rolled
def enumerate_zip_and_unbind(x, w):
    h = w[:2] * 1
    for t, (a, b) in enumerate(zip(x.transpose(0, 1).unbind(1), reversed(x.unbind())), 1):
        h = h * 0.5 + a * b / t
    return h, t


@rolled
def a_comprehension(x, w):
    return torch.stack([(x[t] @ w).sin() for t in range(len(x))], -1)


@rolled
def a_generator(x, w):
    return sum((row @ w).sin() for row in x)


@rolled
def a_counted_while(x, w):
    h, t = w[:2] * 1, 0
    while t < len(x):
        h = h.sin() + x[t]
        t += 1
    return h, t


@rolled
def reduced(x, w):
    return functools.reduce(lambda h, row: h.tanh() @ w + row, x)


@rolled
def nested(x, w):
    h, rows = w[:2] * 1, []
    for row in x:
        for _ in range(len(x)):
            h = h.sin() + row
        for layer in range(2):
            h = h * w[layer]
        rows.append(h)
    return torch.stack(rows)


@rolled
def windows(x, w):
    flat, total = x.flatten(0, 1), w[0] * 0
    for start in range(0, 2 * len(x), 2):
        total = total * 0.5 + flat[start : start + 2].sum(0)
    return total


# Numbers


@rolled
def the_index_as_a_number(x, w):
    h = w[:2] * 1
    for t in range(len(x)):
        h = h * 0.5 + math.cos(t * 0.1) * x[t] + t
    return h


@rolled
def a_carried_float(x, w):
    h, time = w[:2] * 1, 0
    for row in x:
        h = h * 0.5 + row * time
        time += 0.1
    return h, time


# Turns that differ


@rolled
def no_state_at_first(x, w):
    h = None
    for row in x:
        h = row @ w if h is None else h.tanh() + row
    return h, row


@rolled
def first_and_last_turn(x, w):
    h = w[:2] * 1
    for t in range(len(x)):
        if t == 0:
            h = h + 1
        h = h * 0.5 + x[t]
        if t < len(x) - 1:
            h = h.sin()
    else:
        h = -h
    return h


@rolled
def broadcast_and_promoted(x, w):
    h = torch.ones(1, dtype=torch.int64)
    for row in x:
        h = h * 0.5 + row @ w
    return h


@rolled
def leaves_early(x, w):
    h = w[:2] * 1
    for t in range(10_000):
        if t >= len(x):
            break
        h = h * 0.5 + x[t]
    return h, t


# Lists


@rolled
def stacked_with_the_state(x, w):
    h, states = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t])
        states.append(h)
    return torch.stack(states, dim=1), torch.cat(states, -1), len(states), h


@rolled
def indexed_and_sliced(x, w):
    ys = [w[:2] * 1]
    for t in range(len(x)):
        ys.append(ys[-1].sin() + ys[t] * x[t])
    return ys[1] + ys[-1] * ys[-2], torch.stack(ys[1:]), torch.cat(ys[::-1]), torch.stack([x[0]] + ys[:-1])


@rolled
def returns_to_go(x, w):
    advantage, returns = 0, []
    for t in reversed(range(len(x))):
        advantage = x[t] @ w + 0.9 * advantage
        returns.insert(0, advantage)
    return torch.stack(returns)


@rolled
def two_layers(x, w):
    for _ in range(2):
        h, outputs = w[:2] * 1, []
        for row in x:
            h = (h @ w + row).tanh()
            outputs.append(h)
        x = outputs
    return torch.stack(x)


@rolled
def tuples_in_a_list(x, w):
    state, states = (w[:2] * 1, w[2:] * 1), []
    for row in x:
        state = (state[1] + row, state[0].sin())
        states.append(state)
    states.reverse()
    return torch.stack([first * second for first, second in states])


@rolled
def a_list_that_is_returned(x, w):
    h, states = x[0] * 1, []
    for row in x:
        h = h * 0.5 + row
        states.append(h)
    return states, h, states[-1] is h


@rolled
def a_list_under_two_names(x, w):
    ys = earlier = [w[:2] * 1]
    for row in x:
        ys = earlier = ys + [earlier[-1] * 0.5 + row]
    return torch.stack(ys)


# Writes, objects and aliases


@rolled
def fills_a_tensor(x, w):
    h, out = w[:2] * 1, x.new_zeros(2, len(x), 4)
    for t in range(len(x)):
        h = h.sin() + x[t]
        out[:, t] = h
    return out


@rolled
def updates_in_place(x, w):
    u, total = x[0].clone(), 0
    for row in x:
        u[:, 1:] += 0.1 * u[:, :-1].clone()
        u[0] = u[1]
        total += (row @ w).sum()
    return u, total


@dataclasses.dataclass
class Particle:
    place: torch.Tensor
    speed: torch.Tensor


@rolled
def objects_and_closures(x, w):
    first = particle = Particle(w[:2] * 1, w[2:] * 1)
    layers, memory, calls = [w[:2] * 2, w[2:] * 2], {"h": w[:2] * 3}, 0

    def force(row):
        nonlocal calls
        calls += 1
        memory["h"] = memory["h"] * 0.5 + row
        return memory["h"]

    for row in x:
        particle = Particle(particle.place + particle.speed, particle.speed * 0.5 + force(row))
        layers[0], layers[1] = layers[1].sin(), layers[0] + row
    return first.place + particle.place + particle.speed + sum(layers), calls


@rolled
def a_delay_line(x, w):
    past = collections.deque([w[:2] * 1, w[2:] * 1], maxlen=2)
    for row in x:
        past.append(past[0] * 0.5 + row)
    return past[0] + past[1]


@rolled
def ends_with_a_view(x, w):
    previous, h = None, w[:2] * 1
    for t in range(len(x)):
        h = h + x[t] * (1 if previous is None else previous)
        previous = x[t]
    return h, previous


@rolled
def writes_the_last_item(x, w):
    h, states = w[:2] * 1, []
    for row in x:
        h = h * 0.5 + row
        states.append(h)
    h += 1
    return torch.stack(states)


@rolled
def scales_the_last_item_in_bulk(x, w):
    h, states = w[:2].detach() * 1, []
    for row in x:
        h = h * 0.5 + row
        states.append(h)
    torch._foreach_mul_([h], 2.0)
    return torch.stack(states)


@rolled
def draws(x, w):
    h = w[:2] * 1
    for row in x:
        h = F.dropout(h, 0.3) + row * torch.randn_like(row)
    return h


# What must stay unrolled


@unrolled("depends on its number")
def every_third_turn(x, w):
    h = w[:2] * 1
    for t in range(len(x)):
        h = h.sin() if t % 3 == 0 else h + x[t]
    return h


@unrolled("needs the number of the turn")
def picks_from_a_list(x, w):
    h, scales = w[:2] * 1, [0.1 * k for k in range(100)]
    for t in range(len(x)):
        h = h * scales[t] + x[t]
    return h


@unrolled("shape of `rows` changes")
def grows_a_tensor(x, w):
    rows = w[:2]
    for row in x:
        rows = torch.cat([rows, row])
    return rows


@unrolled("also hands it on")
def appends_one_tensor(x, w):
    h, states = w[:2] * 1, []
    for row in x:
        h += row
        states.append(h)
    return torch.stack(states)


@unrolled("which tensor")
def asks_for_identity(x, w):
    h = first = w[:2] * 1
    for row in x:
        h = h + (2 if h is first else 1) * row
    return h


@unrolled("same amount")
def doubles_an_int(x, w):
    h, k = w[:2] * 1, 1
    for row in x:
        h, k = h + row / k, k * 2
    return h


@unrolled("needs each item")
def reads_the_whole_list(x, w):
    pairs = []
    for row in x:
        pairs.append((row @ w, row + 1))
    first, second = zip(*pairs)
    return torch.stack(first) * torch.stack(second)


@unrolled("needs each item")
def joins_an_empty_vector(x, w):
    rows = []
    for row in x:
        rows += [row @ w]
    return torch.cat(rows + [x.new_empty(0)], -1)


@unrolled("may need a float")
def branches_on_a_carried_float(x, w):
    h, rate = w[:2] * 1, 1.0
    for row in x:
        h, rate = h + rate * row, rate * 0.9
    return h if rate < 0.5 else -h


@unrolled("more of a tensor")
def counts_in_a_literal(x, w):
    h, count = w[:2] * 1, torch.tensor(0)
    for row in x:
        count += 1
        h = h + row
    return h * count.item()
