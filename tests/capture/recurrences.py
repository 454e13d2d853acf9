"""Recurrences from practice. Each function returns a module or function, and a maker of its inputs for a length."""

import torch
import torch.nn.functional as F
from torch import nn

RECURRENCES = {}


def recurrence(make):
    RECURRENCES[make.__name__] = make
    return make


@recurrence
def stacked_cells():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru, self.head = nn.LSTMCell(4, 8), nn.GRUCell(8, 8), nn.Linear(8, 3)

        def forward(self, x, state=None):
            h, outputs = None, []
            for step in x.split(1, dim=1):
                state = self.lstm(step.squeeze(1), state)
                h = self.gru(state[0], h)
                outputs += [self.head(h)]
            return torch.stack(outputs, dim=1)

    return Model(), lambda length: [torch.randn(2, length, 4)]


@recurrence
def spiking_neurons():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.synapses, self.steps = nn.Linear(4, 8), 0

        def forward(self, x):
            self.potential, spikes = torch.zeros(2, 8), []
            for step in range(x.size(0)):
                self.potential = 0.9 * self.potential + self.synapses(x[step])
                soft = (self.potential - 1).sigmoid()
                spikes.append(soft + ((self.potential > 1).float() - soft).detach())
                self.potential = self.potential - spikes[-1]
                self.steps += 1
            return torch.stack(spikes).mean(0)

    return Model(), lambda length: [torch.randn(length, 2, 4)]


@recurrence
def runge_kutta():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = nn.Linear(3, 3)

        def slope(self, t, y):
            return self.field(y).tanh() * t.cos()

        def forward(self, y, times):
            solution = torch.empty(len(times), *y.shape)
            solution[0], j = y, 1
            for t0, t1 in zip(times[:-1], times[1:]):
                dt = t1 - t0
                k1 = self.slope(t0, y)
                k2 = self.slope(t0 + dt / 2, y + dt * k1 / 2)
                y = y + dt * k2
                solution[j] = y
                j += 1
            return solution

    return Model(), lambda length: [torch.randn(2, 3), torch.linspace(0, 1, length)]


@recurrence
def kalman_filter():
    def run(observations, A, C):
        mean, covariance, means, covariances = torch.zeros(3), torch.eye(3), [], []
        for z in observations:
            mean, covariance = A @ mean, A @ covariance @ A.T + 0.1 * torch.eye(3)
            gain = covariance @ C.T @ torch.linalg.inv(C @ covariance @ C.T + torch.eye(2))
            mean, covariance = mean + gain @ (z - C @ mean), covariance - gain @ C @ covariance
            means.append(mean)
            covariances.append(covariance)
        return torch.stack(means), torch.stack(covariances)

    return run, lambda length: [torch.randn(length, 2), torch.randn(3, 3) / 3, torch.randn(2, 3)]


@recurrence
def conditional_random_field():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.transitions = nn.Parameter(torch.randn(5, 5))

        def forward(self, emissions, tags, mask):
            length, batch = tags.shape
            score, gold = emissions[0], emissions[0, torch.arange(batch), tags[0]]
            for i in range(1, length):
                following = torch.logsumexp(score.unsqueeze(2) + self.transitions + emissions[i].unsqueeze(1), dim=1)
                score = torch.where(mask[i].unsqueeze(1), following, score)
                gold += self.transitions[tags[i - 1], tags[i]] * mask[i]
                gold += emissions[i, torch.arange(batch), tags[i]] * mask[i]
            return gold - score.logsumexp(1)

    return Model(), lambda length: [
        torch.randn(length, 2, 5),
        torch.randint(5, (length, 2)),
        torch.rand(length, 2) < 0.8,
    ]


@recurrence
def viterbi():
    def decode(emissions, transitions):
        score, history = emissions[0], []
        for emission in emissions[1:]:
            score, best = (score[:, None] + transitions + emission).max(dim=0)
            history.append(best)
        path = [score.argmax()]
        for best in reversed(history):
            path.append(best[path[-1]])
        return torch.stack(path[::-1])

    return decode, lambda length: [torch.randn(length, 5), torch.randn(5, 5)]


@recurrence
def generalized_advantages():
    def estimate(rewards, values, dones, last_value):
        advantages, running, steps = torch.zeros_like(rewards), 0, len(rewards)
        for t in reversed(range(steps)):
            following = last_value if t == steps - 1 else values[t + 1]
            delta = rewards[t] + 0.99 * following * (1 - dones[t]) - values[t]
            advantages[t] = running = delta + 0.99 * 0.95 * (1 - dones[t]) * running
        return advantages

    return estimate, lambda length: [*torch.randn(2, length, 4), (torch.rand(length, 4) < 0.2).float(), torch.randn(4)]


@recurrence
def sinkhorn():
    def transport(cost, iterations):
        kernel = (-cost).exp()
        u = torch.ones(len(cost))
        for _ in range(iterations):
            v = 1 / (kernel.T @ u)
            u = 1 / (kernel @ v)
        return u[:, None] * kernel * v

    return transport, lambda length: [torch.rand(5, 5), length]


@recurrence
def power_iteration():
    def largest(matrix, u, iterations):
        with torch.no_grad():
            for _ in range(iterations):
                F.normalize(matrix.mv(matrix.t().mv(u)), dim=0, out=u)
        return u @ matrix, u

    return largest, lambda length: [torch.randn(5, 4), torch.randn(5), length]


@recurrence
def selective_scan():
    def scan(u, delta, A, B, C):
        decay, drive = (delta[..., None] * A).exp(), delta[..., None] * B[:, :, None] * u[..., None]
        x, ys = torch.zeros(2, 4, 3), ()
        for i in range(u.shape[1]):
            x = decay[:, i] * x + drive[:, i]
            ys = ys + (torch.einsum("bdn,bn->bd", x, C[:, i, :]),)
        return torch.stack(ys, dim=1)

    return scan, lambda length: [*torch.rand(2, 2, length, 4), -torch.rand(4, 3), *torch.randn(2, 2, length, 3)]
