"""Exports a model, and compares every variant that this processor runs with eager."""

import importlib.util

import torch

import firesteel
from firesteel.exporting import variants


def dynamic(tensor, *axes, **limits):
    firesteel.mark_dynamic(tensor, axes, **limits)
    return tensor


def package_in(folder):
    spec = importlib.util.spec_from_file_location("exported", f"{folder}/__init__.py")
    spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
    return package


def only_the_last_variant(monkeypatch):
    """Halves the time of a test that is not about kernels."""
    target = variants.TARGETS[variants.host_target()]
    last = target.instruction_sets[-1]
    monkeypatch.setitem(
        variants.TARGETS, variants.host_target(), target._replace(instruction_sets=(last,), integer_feature=last)
    )


class Exported:
    def __init__(self, model, folder, *args, kwargs=None, verify="never", **options):
        self.model, self.report = model, firesteel.export(model, folder, args, kwargs, verify=verify, **options)
        self.package = package_in(folder)
        self.manifest, self.variants = self.package.manifest, []
        for each in self.manifest["variants"]:
            try:
                self.variants.append(self.package.load(threads=3, instruction_set=each["instruction_set"]))
            except self.package.UnsupportedProcessorError:
                continue
        assert self.variants

    def run(self, *inputs):
        """Give each variant's outputs."""
        return [[torch.from_numpy(out) for out in each.run(*(x.numpy() for x in inputs))] for each in self.variants]

    def check(self, *inputs, reference=None, tolerance=1e-4):
        with torch.no_grad():
            expected = (reference or self.model)(*inputs)
        for outputs in self.run(*inputs):
            wanted = [expected] if isinstance(expected, torch.Tensor) else list(expected)
            torch.testing.assert_close(outputs, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)

    def shapes(self, kind):
        return {each["name"]: each["shape"] for each in self.manifest[kind]}
