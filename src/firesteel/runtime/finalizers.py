"""Tells whether a program could notice the moment at which an object is freed."""

import gc
import types
from collections.abc import Iterable, Iterator
from weakref import getweakrefcount, getweakrefs, ref

import torch

GUARD_BUDGET, TRACE_BUDGET = 16, 256  # how many objects a guard and a trace search, behind the dropped ones
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device})
_LEAVES = _SCALARS | {torch.Tensor, torch.nn.Parameter}
_LASTING = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
_SIZED = (tuple, list, dict, set, frozenset)


def behind(roots: Iterable[object], most: int) -> Iterator[object]:
    """Yield the roots, then up to `most` objects that they hold, nearest first. Only a TRACE_BUDGET enters a module."""
    pending = list(roots)
    most, closed = most + len(pending), torch.nn.Module if most < TRACE_BUDGET else ()
    seen = set(map(id, pending))
    for obj in pending:
        yield obj
        cls = type(obj)
        if cls in _LEAVES or len(pending) >= most or issubclass(cls, (_LASTING, closed)):
            continue
        if cls in _SIZED and len(obj) > TRACE_BUDGET:  # type: ignore[arg-type]
            continue
        held = obj.__closure__ or () if type(obj) is types.FunctionType else gc.get_referents(obj)
        if not _SCALARS.issuperset(map(type, held)):
            fresh = {id(each): each for each in held if type(each) not in _SCALARS and id(each) not in seen}
            seen.update(fresh)
            pending += list(fresh.values())[: most - len(pending)]


def has_finalizer(obj: object) -> bool:
    """Whether freeing this very object runs a `__del__` or a weak reference's callback. Generators do not count."""
    cls = type(obj)
    if cls in _SCALARS or cls is types.GeneratorType or issubclass(cls, _LASTING):
        return False
    # Among the weak references are proxies, which forward every attribute to the object.
    if getweakrefcount(obj) and any(issubclass(type(each), ref) and each.__callback__ for each in getweakrefs(obj)):
        return True
    return cls not in _LEAVES and hasattr(cls, "__del__")


def go_unnoticed(*objects: object) -> bool:
    """Whether these can be freed later than CPython would free them, as far as a short search shows."""
    if _LEAVES.issuperset(map(type, objects)) and not any(map(getweakrefcount, objects)):
        return True
    return not any(map(has_finalizer, behind(objects, GUARD_BUDGET)))


def may_hold(referent: object, *objects: object) -> bool:
    """Whether freeing `objects` might free `referent` too."""
    if referent is None:
        return False
    found = list(behind(objects, TRACE_BUDGET))
    if len(found) >= TRACE_BUDGET or any(type(each) in _SIZED and len(each) > TRACE_BUDGET for each in found):  # type: ignore[arg-type]
        return True
    if issubclass(type(referent), torch.Tensor):  # a view holds its base, and a result what autograd saved
        return any(issubclass(type(each), torch.Tensor) for each in found)
    return any(each is referent for each in found)
