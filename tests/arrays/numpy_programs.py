"""Everyday NumPy code, as expressions over the arguments that `operands` gives."""

import numpy as np

NAMES = "x y v i u m f t"


def operands(rng, rows=5):
    x = rng.normal(size=(rows, 6))
    y = rng.uniform(0.1, 0.9, size=(rows, 6)).astype(np.float32)
    i = rng.integers(-4, 5, size=(rows, 6), dtype=np.int32)
    u = rng.integers(0, 256, size=(rows, 6), dtype=np.uint8)
    f = np.asfortranarray(rng.normal(size=(rows, 6)))
    return x, y, rng.normal(size=6), i, u, x > 0, f, rng.normal(size=(3, rows, 4))


def program(text):
    return eval(f"lambda {', '.join(NAMES.split())}: ({text},)", {"np": np})


GROUPS = {
    "promotion": """y + 1.5, y * np.float64(2), i + 1, i * 0.5, u + 200, u * i, u / 2, m + m, m * 3, y + i, 2 - u,
        y - v[0], i // 3, i % -3, x // 0.3, x % -0.7, u < 300, i == 2.0, y > 0.1, -i, ~m, abs(i), i**2, 2.0**i,
        y**0.5, x**3, y**y, u >> 1, i & 6, m ^ (y > 0.5), divmod(i, 2), x + [1, 2, 3, 4, 5, 6],
        np.add(i, u, dtype=np.float32)""",
    "ufuncs": """np.exp(x), np.log(y), np.sqrt(u), np.sin(i), np.tanh(f), np.arctan2(x, y), np.hypot(x, v),
        np.floor(x), np.rint(x * 4), np.sign(x), np.maximum(x, 0), np.minimum(u, i), np.square(i), np.log1p(y),
        np.arccos(y), np.isnan(x), np.isfinite(i), np.logical_and(x, i), np.logical_not(u), np.logaddexp(x, y),
        np.fmod(x, y), np.deg2rad(x), np.reciprocal(y), np.copysign(y, x), np.power(y, 1.7), np.heaviside(i, 0.5),
        np.ceil(i)""",
    "selection": """np.where(m, x, 0), np.where(i, 1, 2.5), np.where(m, y, 1.0), np.clip(x, -1, 1), u.clip(10, 200),
        np.clip(i, None, 0.5), x.clip(min=v), np.round(x, 2), y.round(), np.nan_to_num(x), np.isclose(x, x + 1e-9),
        x.astype(np.float32), (y * 255).astype("uint8"), i.astype(bool), m.astype(float), f.astype(np.float16)""",
    "reductions": """x.sum(), i.sum(), u.sum(), m.sum(0), u.mean(), i.mean(axis=1), y.mean(1, keepdims=True),
        f.sum(axis=()), t.sum(axis=(0, 2)), t.sum(-1), i.prod(1), x.std(), y.var(0, ddof=1), x.max(), u.min(axis=0),
        m.any(), m.all(1), x.argmax(), np.argmin(t, axis=1), m.argmax(1), np.ptp(x), np.count_nonzero(i, axis=0),
        np.nanmean(x, 1), np.nansum(y), np.nanmax(x), np.average(x, axis=1, weights=y[0]), u.sum() / 2,
        np.add.reduce(i), x.sum() * y""",
    "norms": """np.linalg.norm(x), np.linalg.norm(i, axis=1), np.linalg.norm(v, 1), np.linalg.norm(t, axis=(1, 2)),
        np.linalg.norm(y, np.inf, 0, True), np.linalg.norm(v, 3), x.cumsum(), u.cumsum(1), np.cumprod(y, 0),
        np.diff(x), np.diff(u, 2, axis=0), np.maximum.accumulate(x), np.sort(x), np.argsort(x, 0),
        np.median(x, axis=1), np.argsort(i, kind="stable"), np.median(i), np.searchsorted(np.arange(4.0), x)""",
    "products": """x @ v, x.T @ f, y @ y.T, i @ i.T, v @ v, x.dot(f.T), np.dot(t, t[0].T), np.outer(v, v),
        np.inner(x, f), np.einsum("ij,kj->ik", x, y), np.einsum("ij->j", i), np.einsum("bij,bik", t, t),
        np.einsum("ij->ji", x), np.tensordot(t, x, (1, 0)), np.trace(x), np.vdot(x, f), np.cross(x[:, :3], v[:3]),
        t.mT @ t, np.subtract.outer(v, v), np.kron(v, v[:2])""",
    "views": """x.T, x.reshape(-1, 3), f.reshape(-1), f.ravel("F"), x.ravel(), x.flatten(), f.copy(), np.copy(f),
        t.swapaxes(0, 2), t.transpose(1, 0, 2), np.moveaxis(t, 0, -1), np.expand_dims(v, (0, 2)), x[:1].squeeze(),
        np.atleast_2d(v), np.asarray(x), np.array(f), np.ascontiguousarray(f), np.asarray(i, float),
        x.astype(float, copy=False), np.split(x, 3, axis=1), np.array_split(v, 4), f * 2, f + x,
        t.transpose(2, 0, 1) + 1, np.broadcast_to(v, (2, 6)) + 1""",
    "joins": """np.concatenate([x, y]), np.concatenate((i, u), axis=None), np.stack([x, f], -1), np.vstack([x, v]),
        np.hstack([v, 1]), np.column_stack([v, v]), np.append(v, x), np.tile(v, (2, 2)), np.repeat(i, 2, 0),
        v.repeat(3), np.roll(x, 1), np.roll(t, (1, -1), (0, 2)), np.flip(x) + 0, np.rot90(x) * y.T, np.pad(x, 1),
        np.pad(u, (1, 2), "edge"), np.pad(x, ((0, 7), (2, 2)), mode="reflect"), np.pad(v, 8, "symmetric"),
        np.pad(v, 2, "wrap"), np.triu(x, 1), np.diag(v)""",
    "subscripts": """x[1], x[1, 2], x[-1, ::2], x[..., None, 1:], t[:, 1:3, -1], x[::-1] + x, v[4:0:-2] * 1,
        v[-2::-1].sum(), x[[0, 2]], x[:, [1, 1]], x[i[0], i[1]], t[0, :, i[0, :2] % 4], t[[0, 1], :, [2, 3]],
        v[u % 6], x[x[:, 0].argmax()] * 2, v[v.argmin()], np.take(x, [1, 7]), x.take(i[0], 1),
        np.take_along_axis(x, i, 1), x[np.arange(len(x)), i[:, 0]], x[()]""",
    "masks": """x[m], x[m[:, 0] | True].mean(0), x[np.nonzero(i)], np.where(m)[0] + 1, np.flatnonzero(m),
        np.bincount(u[0] % 4, minlength=5)""",
    "creation": """np.zeros(x.shape), np.ones((2, 3), np.int8, "F"), np.full(3, x[0, 0]), np.zeros_like(f),
        np.full_like(u, 7), np.arange(len(x)), np.arange(1, 2, 0.3), np.arange(9, 0, -2, dtype=np.float32),
        np.linspace(0, 1, len(x)), np.eye(3, k=1), np.linspace(v[0], 2, 4, endpoint=False), np.identity(2, int),
        np.tri(3), np.meshgrid(v, i[0]), np.array([[1, 2], [3, 4]]), np.array([x.min(), 1, v[0]]),
        np.array([v, v], dtype=y.dtype), np.float32(x.sum()), np.array(3.0)""",
    "attributes": """x.shape, t.ndim, x.size, len(x), y.dtype, y.itemsize, y.dtype == np.float32, np.shape(x + 1),
        (x + y).dtype.kind, np.issubdtype(i.dtype, np.integer), x + np.finfo(y.dtype).eps, np.iinfo(u.dtype).max,
        isinstance(x + 1, np.ndarray), isinstance(x.sum(), float), type(i.sum()), np.isscalar(x.sum()),
        float(x.max()), x.sum().shape, i[0].tolist(), [row.sum() for row in t], x.max().item(), round(v[0], 1),
        x.mean().astype(np.float32), np.result_type(y, 1.0)""",
}
