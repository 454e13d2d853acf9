"""What a program's requests and settings leave on disk: nothing that a reader of the files could recover."""

import contextlib
import os
import re
import runpy
import stat
import struct
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

import firesteel
from firesteel import cache
from firesteel.cache import codec, folder
from firesteel.cli import _reported
from firesteel.loops.lowering import RULES
from firesteel.report import logs
from firesteel.runtime.cache import segment_cache
from firesteel.runtime.cache.references import digest
from firesteel.runtime.cache.segment_cache import Learner
from firesteel.verify import bisection

aten = torch.ops.aten
TEXT, OTHER_TEXT = "sk-made-up-4711", "sk-made-up-0815"
INTS, OTHER_INTS = [48271, 69621, 39373], [48271, 69621, 16807]
FLOATS, OTHER_FLOATS = [0.7182818, 0.1415926], [0.7182818, 0.4142135]
TRACES = [
    *(each.encode() for each in (TEXT, TEXT.upper(), TEXT[::-1], *map(str, INTS), *map(str, FLOATS))),
    ", ".join(map(str, TEXT.encode()[:6])).encode(),
    struct.pack("6q", *TEXT.encode()[:6]),
    *(struct.pack("i", each) for each in INTS),
    *(struct.pack(form, each) for form in "fd" for each in FLOATS),
]
HEADS = {
    each: torch.full((2,), at + 1.0) for text in (TEXT, OTHER_TEXT) for at, each in enumerate((text, text.upper()))
}
NESTED = {text.upper(): {"mode": text[::-1]} for text in (TEXT, OTHER_TEXT)}


def pinned(text):
    """Specialises on it, so that what is made of it is a constant of the trace."""
    return next(iter({text: None}))


def failing(x, text):
    try:
        return x + int(text)
    except ValueError as error:
        return x + 1, str(error)


def broken(x, text):
    key = pinned(text)
    print(end="")
    return x * HEADS[key]


def with_keys(x, **given):
    return {key.upper(): x * 2 for key in given}


TEXTS = {
    "encoded": lambda x, text: x.sum() + torch.tensor(list(text.encode())),
    "characters": lambda x, text: x.sum() + torch.tensor([ord(each) for each in text]),
    "key": lambda x, text: x * HEADS[pinned(text)],
    "derived key": lambda x, text: x * HEADS[pinned(text).upper()],
    "behind a derived key": lambda x, text: (x + 1, pinned(NESTED[pinned(text).upper()]["mode"])),
    "returned": lambda x, text: {text: x + 1, "echo": f"<{pinned(text)}>"},
    "error": failing,
    "after a break": broken,
}
PROGRAMS = {
    **{name: (program, TEXT, OTHER_TEXT) for name, program in TEXTS.items()},
    "bytes": (lambda x, data: x.sum() + torch.tensor(list(data)), TEXT.encode(), OTHER_TEXT.encode()),
    "keys": (lambda x, given: with_keys(x, **given), {TEXT: 1}, {OTHER_TEXT: 1}),
    "set": (lambda x, given: (x + 1, sorted(given)), {TEXT, "a"}, {OTHER_TEXT, "a"}),
    "pattern": (lambda x, pattern: (x + 1, pinned(pattern).pattern), re.compile(TEXT), re.compile(OTHER_TEXT)),
    "ints": (lambda x, ids: x.sum() + torch.tensor(ids), INTS, OTHER_INTS),
    "in a kernel": (lambda x, factors: x * factors[0] + factors[1], FLOATS, OTHER_FLOATS),
    "records": (lambda x, rows: x * rows[0]["amount"], [{"amount": INTS[0]}], [{"amount": 5}]),
}


def readable(value):
    """All that decoding gives, with no secret."""
    text, blobs = codec.encode(value)
    for blob in list(blobs):
        with contextlib.suppress(zlib.error):
            blobs.append(zlib.decompress(blob))
    return b"".join([text, *blobs])


def files_under(root):
    return [path for path in Path(root).rglob("*") if path.is_file()]


def assert_no_trace(content):
    assert [trace for trace in TRACES if trace in content] == []


def assert_alike(actual, expected):
    assert repr(actual) == repr(expected)


@pytest.fixture
def variants(monkeypatch):
    """As a reader sees them who has the program, and so knows the key of each site."""
    seen, put = [], cache.put

    def noting(kind, key, value, *args, **kwargs):
        seen.extend([value] * (kind == "segment"))
        return put(kind, key, value, *args, **kwargs)

    monkeypatch.setattr(cache, "put", noting)
    firesteel.reset()
    return seen


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_entry_opens_only_for_its_own_values(name, variants, compile_cache):
    (program, value, other), x = PROGRAMS[name], torch.ones(2)
    fast = firesteel.compile(program)
    for _ in range(2):
        assert_alike(fast(x, value), program(x, value))
    assert any(isinstance(each.content, segment_cache.Sealed) for each in variants)
    assert_no_trace(b"".join([*map(readable, variants), *(path.read_bytes() for path in files_under(compile_cache))]))

    firesteel.reset()
    assert_alike(fast(x, value), program(x, value))
    assert firesteel.stats()["cache_hits"] >= 1 and not firesteel.stats()["segments"]

    firesteel.reset()
    with logs.captured("cache") as said:
        assert_alike(fast(x, other), program(x, other))
    assert any("a private value that it was compiled for has changed" in text for text in said), said


def test_a_sealed_entry_and_its_graph_are_filed_under_the_secret(monkeypatch):
    keys, put = {}, cache.put
    monkeypatch.setattr(cache, "put", lambda *args, **label: keys.update({args[0]: args}) or put(*args, **label))
    firesteel.compile(lambda x, factors: x * factors[0])(torch.ones(2), FLOATS)
    (learner := Learner({}, {})).learns(FLOATS[0])
    assert keys["sealed"][1] == keys["graph"][1] == digest(keys["segment"][3], learner.secret)


def test_a_variable_of_the_environment(variants, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", TEXT)
    firesteel.compile(lambda x: x * HEADS[pinned(os.environ["MADE_UP_KEY"])])(torch.ones(2))
    assert variants and isinstance(variants[0].content, segment_cache.Sealed)
    assert_no_trace(readable(variants))


def test_a_later_variant_does_not_tell_of_earlier_requests(variants):
    fast = firesteel.compile(lambda x, factors: x * factors[0])
    for factor in (FLOATS[0], FLOATS[1], FLOATS[1]):
        fast(torch.ones(2), [factor])
    assert isinstance(variants[-1].content, segment_cache.StoredSegment)  # the number has become an input
    assert_no_trace(readable(variants))


def test_the_order_of_a_set_behind_a_private_key_is_not_remembered_on_disk(variants):
    tags = {text: {object(), object()} for text in (TEXT, OTHER_TEXT)}
    fast = firesteel.compile(lambda x, text: (x + 1, list({*tags[pinned(text)]} | {1.5})) if text else x + 2)
    for text in (TEXT, None):
        fast(torch.ones(2), text)
    assert isinstance(variants[-1].content, segment_cache.StoredSegment)
    assert_no_trace(readable(variants[-1]))


def test_a_changing_number_that_is_fixed_again_is_sealed(variants):
    fast = firesteel.compile(lambda x, ids: x.roll(ids[0]) + len(range(ids[0])[:3]) * [0, 1][ids[0] % 2], dynamic=True)
    for number in INTS:
        fast(torch.ones(2), [number])
    assert variants
    assert_no_trace(readable(variants))


def test_the_elements_of_a_list_cannot_be_guessed_one_by_one(variants):
    firesteel.compile(lambda ids: torch.tensor(ids) * 2)(list(range(500, 540)))
    assert variants[0].content.literals == {}


def test_opening_an_entry_adds_no_key_to_a_table():
    fast, x = firesteel.compile(lambda x, table: (x + 1, pinned(table["key"]))), torch.ones(2)
    fast(x, defaultdict(str, key=TEXT))
    firesteel.reset()
    asked = []
    fast(x, table := defaultdict(lambda: asked.append(len(table)) or ""))
    assert asked == [0] and firesteel.stats()["cache_hits"] == 0


class Service(nn.Module):
    fallback_key = "sk-made-up-4711"

    def __init__(self):
        super().__init__()
        self.api_key, self.mode, self.factors = "sk-made-up-4711", "fast", [0.7182818, 0.1415926]
        self.heads = nn.ModuleDict({TEXT: nn.Sequential(nn.Conv1d(1, 1, 1), nn.GELU())})
        self.register_buffer("ids", torch.tensor(INTS[:1]))

    def forward(self, x, token, ids):
        x = self.heads[token](x) if self.mode == "fast" else None
        return (x * self.factors[0] + torch.tensor(ids)).sin()


def sin_to_cos(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default
    return module


def plant_in_capture(patch):
    patch.setattr("firesteel.pipeline.capture", lambda chain, inputs, *_: {}[inputs[1][1]])


def plant_in_a_kernel(patch):
    patch.setitem(RULES, aten.mul.Tensor, RULES[aten.add.Tensor])


def plant_unfound(patch):
    plant_in_a_kernel(patch)
    patch.setattr(bisection, "find_mismatch", lambda *args: None)


def plant_a_crash(patch):
    patch.setitem(RULES, aten.mul.Tensor, lambda *args: {}[TEXT])


@pytest.mark.parametrize("plant", [plant_in_capture, plant_in_a_kernel, plant_unfound, plant_a_crash])
def test_a_reproducer_shows_the_fault_without_the_data(plant, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    with monkeypatch.context() as patch, torch.no_grad():
        plant(patch)
        with pytest.raises(firesteel.FiresteelError) as caught:
            firesteel.compile(Service(), debug_dir=tmp_path)(torch.full((1, 3), FLOATS[1]), TEXT, INTS)
        (script,) = files_under(tmp_path)
        assert_no_trace(script.read_bytes())
        assert b"is expected" not in script.read_bytes()
        with pytest.raises(type(caught.value)):
            runpy.run_path(str(script))
    with torch.no_grad():
        runpy.run_path(str(script))


def test_all_files_and_folders_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "a" / "b" / "cache"))
    monkeypatch.setenv("FIRESTEEL_LOGS_OUT", str(tmp_path / "log"))
    umask = os.umask(0)
    try:
        firesteel.compile(lambda x: x + 1)(torch.ones(2))
        options = {"passes": [sin_to_cos], "save_tensors": True, "debug_dir": tmp_path / "c" / "d" / "e"}
        with pytest.raises(firesteel.MismatchError):
            firesteel.compile(lambda x: x.sin(), **options)(torch.ones(2))
        logs._open_handlers()[-1].close()
        with _reported(str(tmp_path / "run.html"), "nothing"):
            pass
        firesteel.explain(lambda: None)().save(tmp_path / "explained.html")
    finally:
        os.umask(umask)
    modes = {(path.suffix, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {("", 0o700), *((suffix, 0o600) for suffix in ("", ".entry", ".py", ".bin", ".html"))}


def test_a_relative_xdg_cache_home_is_ignored(monkeypatch):
    monkeypatch.delenv("FIRESTEEL_CACHE_DIR")
    for home, expected in (("here", Path.home() / ".cache"), ("/there", Path("/there"))):
        monkeypatch.setenv("XDG_CACHE_HOME", home)
        assert folder.location() == expected / "firesteel"
