"""Every raw read of memory: CPython's objects, the entries of an `lru_cache`, and torch's tensors and generators.

A layout is used only on a release that support/tested.py lists, and only after a probe has found it in an object
whose contents are known. Otherwise the function for it returns None, 0 or False, and its caller takes the plain way.

A function named `..._words` returns the addresses of words that stay the same only if its subject does. Each may be
read as long as the object lives and the words before it are unchanged.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import operator
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from firesteel.platform import current_platform
from firesteel.support.interrupts import synchronous
from firesteel.support.tested import Shortcut, is_tested

WORD = 8
_ALL_BITS = 2**64 - 1


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def window(address: int, length: int) -> memoryview:
    """Return a view that does not own its memory. Read it only while the owner lives."""
    return memoryview((ctypes.c_char * length).from_address(address))


def words_over(address: int, length: int) -> range:
    return range(address & -WORD, address + length, WORD) if length else range(0)


def read_data(tensor: torch.Tensor, length: int) -> bytes:
    """Copy the first bytes of a CPU tensor's data. This needs no layout, only the public `data_ptr`."""
    return ctypes.string_at(tensor.data_ptr(), length)


def write_data(tensor: torch.Tensor, data: bytes) -> None:
    ctypes.memmove(tensor.data_ptr(), data, len(data))


# CPython's objects. Ask `can_watch_objects` first.

TYPE = object.__basicsize__ - WORD
TUPLE_ITEMS = tuple.__basicsize__
_LIST_LENGTH = 16
_LIST_ITEMS = 24
_REFERENT = 16  # of a weak reference
_CLASS_VERSION = 384
_DICT_VERSION = 24


def can_watch_objects() -> bool:
    return is_tested(Shortcut.GUARD_SNAPSHOTS) and _objects_are_as_expected()


@functools.cache
def _objects_are_as_expected() -> bool:
    cls: Any = type("Probe", (), {"x": 0})
    probe = cls()
    reference = weakref.ref(probe)
    items = [None, ...]
    _, before = probe.x, word_at(id(cls) + _CLASS_VERSION)  # a lookup draws a version
    cls.x = 1
    _, after = probe.x, word_at(id(cls) + _CLASS_VERSION)
    found = list(map(word_at, [*type_words(probe), *referent_words(reference), *length_words(items)]))
    return found == [id(cls), id(probe), 2] and word_at([*item_words(items, 1)][-1]) == id(...) and before != after


def type_words(obj: object) -> list[int]:
    return [id(obj) + TYPE]


def referent_words(reference: weakref.ref[Any]) -> list[int]:
    return [id(reference) + _REFERENT]


def length_words(items: list[Any]) -> list[int]:
    return [id(items) + _LIST_LENGTH]


def item_words(items: list[Any], index: int) -> Iterator[int]:
    """The caller reads the first word before the second is located, so a list that moves in between shows."""
    yield id(items) + _LIST_ITEMS
    yield word_at(id(items) + _LIST_ITEMS) + index % len(items) * WORD


def pointer_words(obj: object, value: object) -> list[int] | None:
    """Find the fields of `obj` that point to `value`."""
    fields = range(id(obj) + object.__basicsize__, id(obj) + type(obj).__basicsize__, WORD)
    return [at for at in fields if word_at(at) == id(value)] or None


def class_version_words(cls: type) -> list[int] | None:
    """Any write to a class or to one of its bases clears its version, and the next lookup draws a new one."""
    type.__getattribute__(cls, "__init__")
    return [id(cls) + _CLASS_VERSION] if word_at(id(cls) + _CLASS_VERSION) % 2**32 else None


def instance_dict_words(obj: object, table: object) -> list[int] | None:
    """Return None if `table` is not the dict that the object points to, as where each thread has its own."""
    place = _c_api("_PyObject_GetDictPtr", ctypes.c_void_p, ctypes.py_object)(obj)
    return [place] if place and word_at(place) == id(table) else None


@functools.cache
def _c_api(name: str, returns: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))


# Versions of dicts

DictVersions = Callable[[Any], list[int]]
DICT_WATCHERS = 8  # that CPython has room for
_COUNTERS_AT_ONCE = 4096


def dict_versions(callback: Callable[[int], int], code: object) -> DictVersions | None:
    """Return a function from a dict to words that never regain their values once it has been written, or has died.

    Up to CPython 3.12 a dict has such a version. Later ones only call a dict's watchers. Ours stops watching it, which
    clears a bit where the version was, and a word of our own counts how often a dict at that address was watched anew.
    `callback` gives the address of the native function for each watcher's number, and `code` owns those functions.
    """
    version_tag: DictVersions = lambda table: [id(table) + _DICT_VERSION]
    versions = _DictWatcher.start(callback, code) if sys.version_info >= (3, 13) else version_tag
    return versions if versions and _sees_writes(versions) else None


class _DictWatcher:
    def __init__(self, number: int) -> None:
        self._number = number
        self._counters: dict[int, int] = {}  # the address of each, by that of the dict
        self._block = 0

    @classmethod
    def start(cls, callback: Callable[[int], int], code: object) -> _DictWatcher | None:
        """A callback must know its watcher's number before that is given out, so there is one for each number."""
        for guess in range(DICT_WATCHERS):
            try:
                number = _c_api("PyDict_AddWatcher", ctypes.c_int, ctypes.c_void_p)(callback(guess))
            except synchronous(RuntimeError):  # all are taken
                return None
            if number == guess:
                _never_freed(code)  # dicts die until the very end of the process
                return cls(number)
            _c_api("PyDict_ClearWatcher", ctypes.c_int, ctypes.c_int)(number)
        return None

    def __call__(self, table: object) -> list[int]:
        if id(table) not in self._counters:
            if (place := len(self._counters) % _COUNTERS_AT_ONCE) == 0:
                self._block = ctypes.addressof(_never_freed((ctypes.c_uint64 * _COUNTERS_AT_ONCE)()))
            self._counters[id(table)] = self._block + WORD * place
        if not word_at(id(table) + _DICT_VERSION) >> self._number & 1:
            ctypes.c_uint64.from_address(self._counters[id(table)]).value += 1
            _c_api("PyDict_Watch", ctypes.c_int, ctypes.c_int, ctypes.py_object)(self._number, table)
        return [id(table) + _DICT_VERSION, self._counters[id(table)]]


def _never_freed(obj: Any) -> Any:
    _c_api("Py_IncRef", None, ctypes.py_object)(obj)
    return obj


def _sees_writes(versions: DictVersions) -> bool:
    """Probe also the writes that go past an object's dict to its values, once the interpreter has specialised them."""

    def write(obj: Any) -> None:
        obj.old = []

    for change in (write, lambda obj: setattr(obj, "new", 0), lambda obj: delattr(obj, "old")):
        cls = type("Probe", (), {})
        for _ in range(100):
            write(probe := cls())
        addresses = versions(vars(probe))
        before = list(map(word_at, addresses))
        change(probe)
        if before == list(map(word_at, addresses)):
            return False
    return True


# The C structures of `functools.lru_cache`. Ask `can_read_lru_caches` first.

_LINK = ("references", "type", "previous", "next", "hash", "key", "result")
_CACHE = (*_LINK, "call", "typed", "table", "hits", "function", "maxsize", "misses", "keyword_mark")
_OBJECTS = ("key", "result", "table", "function", "keyword_mark")


@functools.cache
def _structure(names: tuple[str, ...], pointer: Any) -> Any:
    kinds = dict.fromkeys(_OBJECTS, pointer) | {"typed": ctypes.c_int}
    return type("Layout", (ctypes.Structure,), {"_fields_": [(at, kinds.get(at, ctypes.c_ssize_t)) for at in names]})


def lru_cache_fields(cached: object) -> Any:
    return _structure(_CACHE, ctypes.py_object).from_address(id(cached))


def lru_link_fields(link: object) -> Any:
    return _structure(_LINK, ctypes.py_object).from_address(id(link))


@functools.cache
def can_read_lru_caches() -> bool:
    result = object()

    def function(*args: Any, **kwargs: Any) -> object:
        return result

    cached = functools.lru_cache(7, typed=True)(function)
    cached(1, name=2.0)
    words = _structure(_CACHE, ctypes.c_size_t)
    if not is_tested(Shortcut.LRU_CACHES) or type(cached).__basicsize__ < ctypes.sizeof(words):
        return False
    cache = words.from_address(id(cached))
    held = set(map(id, gc.get_referents(cached)))
    if (cache.function, cache.maxsize, cache.typed) != (id(function), 7, 1) or {cache.table, cache.keyword_mark} - held:
        return False
    fields = lru_cache_fields(cached)
    link = fields.table.get((1, fields.keyword_mark, "name", 2.0, int, float)) if type(fields.table) is dict else None
    return link is not None and _structure(_LINK, ctypes.c_size_t).from_address(id(link)).result == id(result)


# Tensors

address_of = operator.attrgetter("_cdata")  # of the TensorImpl
_INLINE_RANK = 5  # more sizes than this are kept elsewhere
_STORAGE_BYTES = 72  # of a StorageImpl, before its Python object
_IMPL_BYTES = 184  # a TensorImpl has 176 or 184 bytes, and its block of the heap no fewer than 184


class _Metadata(NamedTuple):
    """Offsets in a TensorImpl. After the rank lie the sizes, the strides, the storage offset and the element count."""

    rank: int
    dtype_and_device: int  # four bytes
    dispatch_keys: int  # these tell the layout and the lazy bits


class _Indirect(NamedTuple):
    """Each has the offset of a pointer in a TensorImpl, and then those of fields in what it points to."""

    data: tuple[int, ...]
    version: tuple[int, ...]
    requires_grad: tuple[int, ...]  # the table of methods, the flag and the `grad_fn`


@functools.cache
def handle_offset() -> int:
    """Return where a Python tensor holds its `at::Tensor`, which points to the TensorImpl, or 0."""
    if not is_tested(Shortcut.TENSOR_LAYOUT):
        return 0
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = torch.empty(0, device="cpu")
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, WORD)
    return next((at for at in offsets if word_at(id(tensor) + at) == address_of(tensor)), 0)


def metadata_fields(tensor: torch.Tensor) -> list[tuple[int, int, int]] | None:
    """Return the offset, mask and value of each word that tells a tensor's geometry, dtype, device or layout.

    Unlike `metadata_words`, they leave out the storage offset and all padding, so they are equal in like tensors.
    """
    if (layout := _metadata()) is None or (rank := tensor.dim()) > _INLINE_RANK:
        return None
    sizes = [layout.rank + (1 + dim) * WORD for dim in range(rank)]
    strides = [offset + _INLINE_RANK * WORD for offset in sizes]
    masks = dict.fromkeys([layout.rank, *sizes, *strides, layout.dispatch_keys], _ALL_BITS)
    masks[layout.dtype_and_device] = 2**32 - 1
    return [(offset, mask, word_at(address_of(tensor) + offset) & mask) for offset, mask in masks.items()]


def metadata_words(tensor: torch.Tensor) -> list[int] | None:
    if (layout := _metadata()) is None or tensor.dim() > _INLINE_RANK:
        return None
    impl = address_of(tensor)
    return [id(tensor) + handle_offset(), *range(impl + layout.rank, impl + layout.dispatch_keys + WORD, WORD)]


def data_words(tensor: torch.Tensor) -> list[int] | None:
    return (offsets := _indirect()) and _words_behind(tensor, offsets.data)


def version_words(tensor: torch.Tensor) -> list[int] | None:
    return (offsets := _indirect()) and _words_behind(tensor, offsets.version)


def requires_grad_words(tensor: torch.Tensor) -> list[int] | None:
    """A view also requires a gradient if its base does."""
    bases = [] if tensor._base is None else [tensor._base]
    return (offsets := _indirect()) and _words_behind(tensor, offsets.requires_grad, *bases)


def _words_behind(tensor: torch.Tensor, offsets: tuple[int, ...], *bases: torch.Tensor) -> list[int]:
    pointer, *fields = offsets
    words = [id(tensor) + handle_offset()]
    for impl in map(address_of, (tensor, *bases)):
        target = word_at(impl + pointer)
        words += [impl + pointer, *[target + field for field in fields if target]]
    return words


def storage_state(tensor: torch.Tensor) -> memoryview | None:
    """Return bytes that differ while anything else refers to its storage, even weakly, or once that has been altered.

    They are the counts of references, the data, its owner, its size and its flags. Read them only while `tensor` lives.
    """
    if (offsets := _indirect()) is None:
        return None
    return window(word_at(address_of(tensor) + offsets.data[0]), _STORAGE_BYTES).cast("B")


@functools.cache
def _metadata() -> _Metadata | None:
    if not handle_offset():
        return None
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty_strided((2, 1, 3, 1, 1), (5, 7, 1, 11, 13), dtype=torch.float64, device="cpu")
    impl = ctypes.string_at(address_of(probe), _IMPL_BYTES)
    geometry = struct.pack("13q", probe.dim(), *probe.shape, *probe.stride(), probe.storage_offset(), probe.numel())
    float64_on_cpu = struct.pack("Hbb", 7, 0, -1)
    rank = impl.find(geometry + float64_on_cpu)
    keys = impl.find(struct.pack("Q", torch._C._dispatch_keys(probe).raw_repr()), rank + len(geometry))
    return _Metadata(rank, rank + len(geometry), keys) if 0 < rank < keys else None


@functools.cache
def _indirect() -> _Indirect | None:
    """The probe reads only objects that it knows to be there, so the offsets of the pointers are given, and checked."""
    if not handle_offset():
        return None
    storage, autograd, named, counter = range(16, 48, WORD)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        probe, source = (torch.zeros(3, dtype=torch.float32, device="cpu") for _ in range(2))
        pointer = lambda offset: word_at(address_of(probe) + offset)
        if pointer(storage) != probe.untyped_storage()._cdata or pointer(autograd):
            return None
        if pointer(named) or not pointer(counter):
            return None
        data = [at for at in range(0, 6 * WORD, WORD) if word_at(pointer(storage) + at) == probe.data_ptr()]
        version = _changed(pointer(counter), 3 * WORD, lambda: torch._C._increment_version([probe]))
        if not probe.requires_grad_().requires_grad or not pointer(autograd):
            return None
        flag = _changed(pointer(autograd), _IMPL_BYTES, lambda: probe.requires_grad_(False))
        with torch.enable_grad():
            grad_fn = _changed(pointer(autograd), _IMPL_BYTES, lambda: probe.add_(source.requires_grad_()))
    if not (data and grad_fn and len(version) == len(flag) == 1):
        return None
    return _Indirect((storage, data[0]), (counter, version[0]), (autograd, 0, flag[0], grad_fn[0]))


def _changed(start: int, size: int, action: Callable[[], object]) -> list[int]:
    """Return the offsets of the words that `action` changes."""
    before = {offset: word_at(start + offset) for offset in range(0, size, WORD)}
    action()
    return [offset for offset, word in before.items() if word_at(start + offset) != word]


# torch's `CPUGeneratorImpl`

GENERATOR_MUTEX = 2 * WORD  # after the pointer to its virtual functions, and its counts of references
TWISTER_LEFT, TWISTER_NEXT, TWISTER_STATE = 8, 16, 20  # in its engine, which starts with the seed
_AFTER_MUTEX = 3 * WORD  # the device, the dispatch keys and the Python object


@functools.cache
def twister_offset() -> int:
    """Return the offset of a generator's Mersenne twister, or 0. Only the holder of its mutex may touch that."""
    if not is_tested(Shortcut.SAMPLERS):
        return 0
    seed = 0x0123456789ABCDEF
    probe = torch.Generator()
    start, platform = address_of(probe), current_platform()
    for mutex in platform.unlocked_mutexes:
        offset = GENERATOR_MUTEX + len(mutex) + _AFTER_MUTEX
        unlocked_then_the_cpu = mutex + struct.pack("bb", 0, -1)
        found = ctypes.string_at(start + GENERATOR_MUTEX, len(unlocked_then_the_cpu))
        if all(byte == unlocked_then_the_cpu[at] for at, byte in enumerate(found) if at not in platform.mutex_padding):
            probe.manual_seed(seed)  # only now, since on macOS a mutex changes for good when it is first locked
            fields = struct.unpack("Qi?II", ctypes.string_at(start + offset, TWISTER_STATE + 4))
            return offset if fields == (seed, 1, True, 0, seed % 2**32) else 0
    return 0
