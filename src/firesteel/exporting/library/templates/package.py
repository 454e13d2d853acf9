"""A model that firesteel has exported. It needs only NumPy.

    outputs = run(first, second, name=third)  # a tuple of arrays

`manifest` names the inputs and the outputs. `load` gives a model with options of its own.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import struct
import sys
from contextlib import suppress
from typing import Any

__all__ = [
    "CheckError",
    "Model",
    "State",
    "UnsupportedProcessorError",
    "load",
    "manifest",
    "reset",
    "run",
    "set_threads",
]

# As in manifest.json. Importing `json` would take longer than all the rest of this file.
manifest: dict[str, Any] = {}

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_MAX_RANK = 16
_ALIGNMENT = 64
_EARLY_BYTES = 1 << 30  # of weights, that one thread checks in about the time of NumPy's import
_ELF_HEADER = struct.Struct("<40xQ10xHH")
_DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


class CheckError(IndexError, RuntimeError):
    """The model has met a value that it cannot take, such as an index out of range."""


class UnsupportedProcessorError(RuntimeError):
    """The export has no code that this processor can run."""


# The exception for each `firesteel_status` after the first.
_ERRORS = (
    *(ValueError, TypeError, ValueError, CheckError, OSError),
    *(ValueError, RuntimeError, MemoryError, UnsupportedProcessorError),
)
_int, _pointer, _text = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p


class _Tensor(ctypes.Structure):
    _fields_ = [("data", _pointer), ("bytes", _int), ("dtype", _int), ("rank", _int), ("shape", _int * _MAX_RANK)]


class _Description(ctypes.Structure):
    _fields_ = [("format", _int), ("manifest", _text)]


class _Options(ctypes.Structure):
    _fields_ = [("threads", _int), ("instruction_set", _text), ("trust_weights", _int)]


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "describe": (ctypes.POINTER(_Description),),
    "load": (ctypes.c_int, _text, _pointer, _pointer),
    "set_threads": (ctypes.c_int, _pointer, _int),
    "instruction_set": (_text, _pointer),
    "size_outputs": (ctypes.c_int, _pointer, _int, _pointer, _int),
    "run": (ctypes.c_int, _pointer, _pointer, _pointer, _int, _pointer, _int),
    "free": (None, _pointer),
    "create_state": (ctypes.c_int, _pointer, _pointer),
    "reset_state": (ctypes.c_int, _pointer),
    "state_tensor": (ctypes.c_int, _pointer, _int, _pointer),
    "free_state": (None, _pointer),
    "last_error": (_text,),
}


def _check_manifest(written: bytes) -> None:
    path = os.path.join(_FOLDER, "manifest.json")
    with open(path, "rb") as file:
        if (text := file.read()) == written:
            return
    import json

    try:
        found = json.loads(text)
        if (number := int(found["format"])) > (own := manifest["format"]):
            raise RuntimeError(f"{path} has format {number}, which is newer than this package's format {own}")
        is_ours = found["id"] == manifest["id"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if not is_ours:
        raise ValueError(f"{path} belongs to another export than {__file__}")


def _require_whole(path: str) -> None:
    """Linux would map an ELF file that is cut short, and crash on its missing pages. Its section table comes last."""
    with open(path, "rb") as file:
        head, size = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\xff"), file.seek(0, os.SEEK_END)
    table, entry_bytes, entries = _ELF_HEADER.unpack(head)
    if size < table + entry_bytes * entries:
        raise ValueError(f"{path} is damaged or cut short")


def _open_library() -> dict[str, Any]:
    """Give its functions."""
    here = "windows-x86_64" if sys.platform == "win32" else f"{sys.platform}-{os.uname().machine}"
    if manifest["target"] != here:
        raise OSError(f"{_FOLDER} was exported for {manifest['target']}, and this is {here}")
    if sys.platform == "linux":
        _require_whole(os.path.join(_FOLDER, manifest["library"]))
    # A path gives the library that it gave before, even if the folder has been exported anew. So the second try spells
    # the same path in a way that is this export's alone.
    for detour in ("", "".join(f".{os.sep * (1 + ord(digit) % 8)}" for digit in manifest["id"][:12])):
        library = ctypes.CDLL(os.path.join(_FOLDER, detour + manifest["library"]))
        names = {name: f"{manifest['prefix']}_{name}" for name in _SIGNATURES}
        if not hasattr(library, names["describe"]):
            continue
        functions = {name: ctypes.CFUNCTYPE(*_SIGNATURES[name])((names[name], library)) for name in names}
        if manifest["id"].encode() in (written := functions["describe"]().contents.manifest):
            _check_manifest(written)
            return functions
    raise ValueError(f"{manifest['library']} in {_FOLDER} belongs to another export than {__file__}")


_api = _open_library()


def _call(name: str, *arguments: object) -> None:
    if status := _api[name](*arguments):
        raise _ERRORS[status - 1](_api["last_error"]().decode(errors="replace"))


class _Handle:
    """A running call holds its handles, so nothing is freed under it."""

    def __init__(self, create: str, free: str, *arguments: object) -> None:
        self._as_parameter_, self._free = _pointer(), _api[free]
        _call(create, *arguments, ctypes.byref(self._as_parameter_))

    def __del__(self) -> None:
        self._free(self._as_parameter_)

    def __reduce__(self) -> Any:
        raise TypeError("a loaded model or its state cannot be copied or pickled")


def _load(options: _Options) -> _Handle:
    return _Handle("load", "free", os.fsencode(_FOLDER), ctypes.byref(options))


def _raised_here(kind: type[Exception]) -> tuple[type[Exception], ...]:
    """For an `except` clause. It lets pass what a signal handler raises, whose frame is then in the traceback."""
    traceback = sys.exc_info()[2]
    return () if traceback and traceback.tb_next else (kind,)


def _weights_stamp() -> tuple[int, ...]:
    try:
        found = os.stat(os.path.join(_FOLDER, manifest["weights"]["file"]))
    except _raised_here(OSError):
        return ()  # loading reports it
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _check_weights_early() -> None:
    """Run beside NumPy's import, which keeps one core busy. The first load reports any fault."""
    try:
        with suppress(Exception):
            stamp = _weights_stamp()
            _load(_Options(threads=1))
            _sound_weights.append(stamp)
    finally:
        _early_check.release()


def _were_weights_checked() -> bool:
    """Only the first load skips the check, and only if the file is as it was."""
    with suppress(IndexError):
        return _sound_weights.pop() == _weights_stamp()
    return False


_sound_weights: list[tuple[int, ...]] = []
_early_check = _thread.allocate_lock()
if "numpy" not in sys.modules and manifest["weights"]["bytes"] <= _EARLY_BYTES:
    _early_check.acquire()
    try:
        _thread.start_new_thread(_check_weights_early, ())
    except _raised_here(RuntimeError):  # the system has no thread to give
        _early_check.release()

import numpy as np  # noqa: E402

_early_check.acquire()


class _Port:
    """NumPy has no bfloat16, so such a tensor is taken and given as float32."""

    def __init__(self, described: dict[str, Any]) -> None:
        self.name, self.code = described["name"], _DTYPES.index(described["dtype"]) + 1
        self.is_bfloat16 = described["dtype"] == "bfloat16"
        self.dtype = np.dtype("float32" if self.is_bfloat16 else described["dtype"])
        self.stored = np.dtype("uint16") if self.is_bfloat16 else self.dtype

    def take(self, kind: str, value: Any) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype != self.dtype:
            is_plain = not hasattr(value, "dtype")  # numbers and lists have no dtype to be wrong about
            is_convertible = is_plain and (not array.size or np.can_cast(array.dtype, self.dtype, "same_kind"))
            is_convertible |= is_plain and array.dtype.kind + self.dtype.kind == "iu"
            if not is_convertible and array.dtype.name not in (self.dtype.name, _DTYPES[self.code - 1]):
                raise TypeError(f"{kind} '{self.name}' has dtype {array.dtype}, and must have {self.dtype}")
            given, array = array, array.astype(self.dtype)
            if self.dtype.kind in "iu" and (given != array).any():
                raise ValueError(f"{kind} '{self.name}' has a number that does not fit in {self.dtype}")
        if self.is_bfloat16:
            bits = array.view(np.uint32).astype(np.uint64)
            rounded = (bits + (bits >> np.uint64(16) & np.uint64(1)) + np.uint64(0x7FFF)) >> np.uint64(16)
            array = np.where(np.isnan(array), np.uint64(0x7FC0), rounded).astype(np.uint16)
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")

    def give(self, array: np.ndarray) -> np.ndarray:
        if not self.is_bfloat16:
            return array
        bits = array.astype(np.uint32)
        bits <<= np.uint32(16)
        return bits.view(np.float32)


_inputs, _outputs, _states = (list(map(_Port, manifest[kind])) for kind in ("inputs", "outputs", "states"))
_Inputs, _Outputs = _Tensor * len(_inputs), _Tensor * len(_outputs)


def _bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    names = [port.name for port in _inputs]
    rest = names[len(args) :]
    if len(args) > len(names):
        raise TypeError(f"the model takes the inputs {names}, and is given {len(args)}")
    for name in kwargs.keys() - rest:
        raise TypeError(f"input {name!r} is given twice" if name in names else f"no input is named {name!r}: {names}")
    if missing := [name for name in rest if name not in kwargs]:
        raise TypeError(f"the inputs {missing} are missing")
    return [*args, *(kwargs[name] for name in rest)]


class State:
    """The tensors that live from one call to the next, such as a language model's cache. Calls with one take turns."""

    def __init__(self, model: _Handle) -> None:
        self._model, self._handle = model, _Handle("create_state", "free_state", model)

    def run(self, /, *args: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Take the inputs in order or by name, and give the outputs in order."""
        arrays = [port.take("input", value) for port, value in zip(_inputs, _bind(args, kwargs))]
        inputs, outputs, results = _Inputs(), _Outputs(), []
        for tensor, port, array in zip(inputs, _inputs, arrays):
            tensor.data, tensor.bytes, tensor.dtype, tensor.rank = (
                array.ctypes.data,
                array.nbytes,
                port.code,
                array.ndim,
            )
            tensor.shape = array.shape[:_MAX_RANK]
        _call("size_outputs", inputs, len(inputs), outputs, len(outputs))
        for tensor, port in zip(outputs, _outputs):
            memory = np.empty(tensor.bytes + _ALIGNMENT, np.uint8)
            start = memory.ctypes.data
            tensor.data = start + -start % _ALIGNMENT
            results.append(np.ndarray(tensor.shape[: tensor.rank], port.stored, memory, -start % _ALIGNMENT))
        _call("run", self._model, self._handle, inputs, len(inputs), outputs, len(outputs))
        return tuple(map(_Port.give, _outputs, results))

    def reset(self) -> None:
        """Give the tensors the values that they had when the model was exported."""
        _call("reset_state", self._handle)

    def tensors(self) -> dict[str, np.ndarray]:
        """Give a copy of each tensor, by name."""
        return {port.name: port.give(self._view(number).copy()) for number, port in enumerate(_states)}

    def assign(self, name: str, value: Any) -> None:
        """Overwrite one tensor."""
        if name not in (names := [port.name for port in _states]):
            raise KeyError(f"no state is named {name!r}: {names}")
        number = names.index(name)
        view, array = self._view(number), _states[number].take("state", value)
        if array.shape != view.shape:
            raise ValueError(f"state '{name}' has shape {view.shape}, and is given {array.shape}")
        view[...] = array

    def _view(self, number: int) -> np.ndarray:
        tensor = _Tensor()
        _call("state_tensor", self._handle, number, ctypes.byref(tensor))
        memory = (ctypes.c_char * tensor.bytes).from_address(tensor.data)
        return np.ndarray(tensor.shape[: tensor.rank], _states[number].stored, memory)


class Model:
    """The mapped weights, and a pool of threads. Any thread may run it. It is freed with its last reference."""

    def __init__(self, threads: int = 0, instruction_set: str | None = None, check_weights: bool = True) -> None:
        """`threads` counts the caller's, and 0 stands for all processors. By default, the fastest variant is used."""
        name = None if instruction_set is None else instruction_set.encode()
        self._handle = _load(_Options(threads, name, not check_weights or _were_weights_checked()))
        self.instruction_set: str = _api["instruction_set"](self._handle).decode()
        self.state = self.new_state()

    def run(self, /, *args: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Run with `self.state`."""
        return self.state.run(*args, **kwargs)

    def new_state(self) -> State:
        return State(self._handle)

    def set_threads(self, threads: int) -> None:
        _call("set_threads", self._handle, threads)


load = Model
_loaded: dict[str, Model] = {}


def _default(threads: int = 0) -> Model:
    """Of two threads that load it at once, one wins. A lock could be held across a fork."""
    return _loaded.get("default") or _loaded.setdefault("default", Model(threads))


def run(*args: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
    """Take the inputs in order or by name, and give the outputs in order. The first call loads the model."""
    return _default().state.run(*args, **kwargs)


def reset() -> None:
    """Give the state of `run` the values that it had when the model was exported."""
    _default().state.reset()


def set_threads(threads: int) -> None:
    """Set the count of threads that calls of `run` share. 0 stands for all processors."""
    _default(threads).set_threads(threads)
