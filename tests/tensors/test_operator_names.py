"""Each name in a table of operators exists in torch. A misspelt one would silently match nothing."""

import operator

import pytest
import torch

from firesteel.capture.tensors.models import tensor_queries, torch_modes, torch_ops
from firesteel.capture.tensors.recording import op_arguments, operator_calls
from firesteel.compare import reruns
from firesteel.graph.optimize import affine
from firesteel.runtime.transactions import rollback
from firesteel.torch_api import aten_properties
from firesteel.torch_api.fakes import dry_runs, mode
from firesteel.torch_api.names import private
from firesteel.torch_api.tracing import is_aten_name

ATEN_TABLES = {name: table for name, table in vars(aten_properties).items() if isinstance(table, frozenset)} | {
    "foreach": [f"_foreach_{name}" for name in aten_properties.FOREACH_LOOPS],
    "dry runs": dry_runs.STRATEGIES,
    "corrections": [name.removeprefix("aten::").partition(".")[0] for name in mode.CORRECTIONS],
    "partial writes": rollback.SELECTIVE,
    "domains": reruns.DOMAINS,
    "affine rules": affine._RULES,
}
PYTHON_TABLES = {
    "bindings": (torch_ops._BINDINGS, torch, torch.Tensor),
    "opaque": (torch_ops._OPAQUE, torch, torch.Tensor, torch.ops.aten),
    "whole methods": (torch_ops._WHOLE_METHODS, torch.Tensor),
    "harmless attributes": (torch_ops._HARMLESS_ATTRIBUTES, torch, torch.nn, torch.Tensor, list),
    "distributed queries": (torch_ops._DISTRIBUTED_QUERIES, torch.distributed),
    "distributed wrappers": (torch_ops._DISTRIBUTED_WRAPPERS, torch.nn.parallel.DistributedDataParallel),
    "fixed attributes": (tensor_queries._FIXED | tensor_queries._VIEWS, torch.Tensor),
    "reshaping": (operator_calls.RESHAPING, torch.Tensor),
    "sized factories": (op_arguments._SIZED_FACTORIES, torch),
    "sized methods": (op_arguments._SIZED_METHODS, torch.Tensor, torch.nn.functional),
    "foldable": (tensor_queries.FOLDABLE, torch, torch.Tensor, operator),
}


@pytest.mark.parametrize("names", ATEN_TABLES.values(), ids=ATEN_TABLES)
def test_aten_names_exist(names):
    assert names and [name for name in names if not is_aten_name(name)] == []


@pytest.mark.parametrize("table", PYTHON_TABLES.values(), ids=PYTHON_TABLES)
def test_python_names_exist(table):
    names, *owners = table
    assert names and [name for name in names if not any(hasattr(owner, name) for owner in owners)] == []


def test_readers_of_settings_exist():
    assert [path for path in torch_modes._SETTINGS.split() if not private(path)] == []


def test_a_misspelt_name_is_noticed():
    assert is_aten_name("softplus") and not is_aten_name("softpuls")
