"""Writes the coefficients of the CPU's vector math, found by the Remez exchange.

python tools/fit_polynomials.py > src/firesteel/llvm/polynomials.py
"""

import struct
import sys
import textwrap

from mpmath import mp

mp.dps = 50
GRID = 1500


def flattened_erfc(x):
    return (1 + 2 * x) * mp.exp(x**2) * mp.erfc(x) - 1


def erf_root(x):
    return mp.erfc(x) ** (-1 / mp.mpf(8))


def stirling_rest(x):
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


# name: (what it approximates, the function, the weight that makes its error relative, interval, degrees)
FITS = {
    "EXPM1": (
        "(exp(r) - 1 - r) / r**2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: abs(r**2 / mp.expm1(r)),
        (-0.3467, 0.34671),
        (4, 10),
    ),
    "LOG": (
        "(2 * atanh(s) / s - 2) / z, with z = s**2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        lambda z: z / 2,
        (1e-9, 0.0295),
        (2, 6),
    ),
    "SIN": (
        "(sin(r) - r) / r**3, in z = r**2",
        lambda z: (mp.sin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.sin(mp.sqrt(z)),
        (1e-9, 2.52),
        (3, 7),
    ),
    "ATAN": (
        "(atan(r) - r) / r**3, in z = r**2",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
        (1e-9, 1.0),
        (7, 19),
    ),
    "ERFC": (
        "(1 + 2 * x) * exp(x**2) * erfc(x) - 1, in q = (x - 2) / (x + 2)",
        lambda q: flattened_erfc(2 * (1 + q) / (1 - q)),
        lambda q: 1,
        (-1.0, 0.87),
        (10, 24),
    ),
    "ERF": (
        "(erfc(x) ** (-1 / 8) - 1) / x",
        lambda x: (erf_root(x) - 1) / x,
        lambda x: 8 * x * mp.erfc(x) / erf_root(x) / mp.erf(x),
        (1e-9, None),
        (8, 21),
    ),
    "ASIN": (
        "(asin(r) - r) / r**3, in z = r**2",
        lambda z: (mp.asin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.asin(mp.sqrt(z)),
        (1e-9, 0.25),
        (4, 11),
    ),
    "LOG_TAIL": (
        "(2 * atanh(s) / s - 2 - 2 * z / 3) / z**2, with z = s**2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
        (1e-9, 0.0295),
        (None, 6),
    ),
    "LGAMMA": (
        "lgamma(2 + t) / t",
        lambda t: mp.loggamma(2 + t) / t,
        lambda t: t / mp.loggamma(2 + t),
        (-0.7501, 0.2501),
        (8, 18),
    ),
    "STIRLING": (
        "x * (lgamma(x) - (x - 1/2) * log(x) + x - log(2 * pi) / 2), in w = 1 / x**2",
        lambda w: stirling_rest(1 / mp.sqrt(w)),
        lambda w: w,
        (1e-9, 1 / 64),
        (1, 5),
    ),
}
ERF_REACHES_ONE = (4.0, 6.0)


def remez(function, weight, low, high, degree):
    grid = [low + (high - low) * (1 - mp.cos(mp.pi * i / GRID)) / 2 for i in range(GRID + 1)]
    values, weights = [function(x) for x in grid], [weight(x) for x in grid]
    points = [round(GRID * (i + 0.3) / (degree + 2)) for i in range(degree + 2)]
    for _ in range(25):
        rows = [[grid[p] ** k for k in range(degree + 1)] + [(-1) ** i / weights[p]] for i, p in enumerate(points)]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[p] for p in points]))
        errors = [w * (v - mp.polyval(coefficients[::-1], x)) for x, v, w in zip(grid, values, weights)]
        peaks = []
        for i, error in enumerate(errors):
            if not peaks or (error > 0) != (errors[peaks[-1]] > 0):
                peaks.append(i)
            elif abs(error) > abs(errors[peaks[-1]]):
                peaks[-1] = i
        while len(peaks) > degree + 2:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        points, worst = peaks, max(map(abs, errors))
        if worst < 1.01 * abs(level):
            break
    return coefficients, worst


def main():
    print('"""Minimax polynomials, lowest power first. Written by tools/fit_polynomials.py."""\n\nimport torch')
    for name, (meaning, function, weight, (low, high), degrees) in FITS.items():
        print(f"\n# {meaning}\n{name} = {{")
        for dtype, degree, end in zip(("float32", "float64"), degrees, ERF_REACHES_ONE):
            if degree is None:
                continue
            coefficients, error = remez(function, weight, mp.mpf(low), mp.mpf(high or end), degree)
            print(f"{name} {dtype}: relative error {float(error):.1e}", file=sys.stderr)
            single = lambda number: f"{struct.unpack('f', struct.pack('f', number))[0]:.9g}"
            numbers = ", ".join(map(single if dtype == "float32" else str, map(float, coefficients)))
            rows = textwrap.indent(textwrap.fill(f"{numbers},", 112, break_on_hyphens=False), " " * 8)
            print(f"    torch.{dtype}: (\n{rows}\n    ),")
        print("}  # fmt: skip")


if __name__ == "__main__":
    main()
