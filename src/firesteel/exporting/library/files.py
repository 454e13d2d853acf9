"""Writes the files of an export. docs/export-c.md describes them.

manifest.json          what the folder holds, and the version of its format
weights.safetensors    `weights.py`
libNAME.so, NAME.dll   `linking.py`, and then one of `containers/`
NAME.h, NAME.def       for C, and for Microsoft's linker
__init__.py            the same for every export, but for its copy of the manifest
"""

from __future__ import annotations

import hashlib
import json
import pprint
import py_compile
import re
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from firesteel.exporting.library import abi, linking, processors, weights
from firesteel.exporting.library.containers import elf, pe
from firesteel.exporting.library.containers.shared_library import SharedLibrary
from firesteel.exporting.program import ExportedProgram, Port
from firesteel.support.interrupts import suppress
from firesteel.version import VERSION

TEMPLATES = Path(__file__).with_name("templates")
KIND = "firesteel export"
PYTHON_FILE, PYTHON_CACHE = "__init__.py", "__pycache__"
MANIFEST_LINE = "manifest: dict[str, Any] = {}\n"  # in the package's template
LONGEST_PREFIX = 64


class Container(NamedTuple):
    file_name: str
    write: Callable[[SharedLibrary], bytes]
    templates: dict[str, str]  # by the suffix of their files


CONTAINERS = {
    "linux": Container("lib{}.so", elf.write, {".h": "header.h.jinja"}),
    "windows": Container("{}.dll", pe.write, {".h": "header.h.jinja", ".def": "exports.def.jinja"}),
}


def write(program: ExportedProgram, folder: Path, name: str) -> None:
    """Fill an empty folder. `name` is the one that it will have, from which the C API gets its prefix."""
    container, prefix = CONTAINERS[program.variants[0].machine.system.name], prefix_for(name)
    stored = [state for state in program.states if weights.bytes_of(state.initial).any()]
    tensors = [*program.weights.items(), *((f"state.{each.port.name}", each.initial) for each in stored)]
    file = weights.write(folder / abi.WEIGHTS_FILE, tensors)
    offsets = dict(zip(stored, file.offsets[len(program.weights) :]))

    library = container.file_name.format(prefix)
    names = [
        abi.MANIFEST_FILE,
        abi.WEIGHTS_FILE,
        library,
        *(prefix + each for each in container.templates),
        PYTHON_FILE,
    ]
    manifest = _manifest(program, prefix, library, names, file)
    text = json.dumps(manifest, indent=2) + "\n"
    initial_offsets = [offsets.get(state, 0) for state in program.states]
    identity = linking.Identity(prefix, library, text, int(manifest["id"][:16], 16), file, initial_offsets)

    (folder / library).write_bytes(container.write(linking.link(program, identity)))
    for suffix, template in container.templates.items():
        (folder / f"{prefix}{suffix}").write_bytes(_render(template, manifest).encode("ascii"))
    write_package(folder, manifest)
    (folder / abi.MANIFEST_FILE).write_bytes(text.encode("ascii"))


def write_package(folder: Path, manifest: dict[str, Any]) -> None:
    """With its bytecode for this Python. In a read-only image, each start would otherwise spend 5 ms compiling it."""
    source, bytecode = folder / PYTHON_FILE, folder / PYTHON_CACHE / f"__init__.{sys.implementation.cache_tag}.pyc"
    head, _, tail = (TEMPLATES / "package.py").read_text("ascii").partition(MANIFEST_LINE.format({}))
    source.write_bytes((head + MANIFEST_LINE.format(pprint.pformat(manifest, sort_dicts=False)) + tail).encode())
    checked = py_compile.PycInvalidationMode.CHECKED_HASH  # which outlasts copying, as a time stamp does not
    py_compile.compile(str(source), str(bytecode), PYTHON_FILE, doraise=True, optimize=0, invalidation_mode=checked)


def own_files(folder: Path) -> set[str] | None:
    """Give the names that an export of any format has put in its folder, or None if the folder is no export."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads((folder / abi.MANIFEST_FILE).read_bytes()):
            case {"kind": kind, "files": list(names)} if kind == KIND:
                return {name for name in names if isinstance(name, str)} | {PYTHON_CACHE}
    return None


def prefix_for(name: str) -> str:
    """Make a C identifier of any text."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    prefix = "_".join(re.findall("[A-Za-z0-9]+", letters))[:LONGEST_PREFIX].rstrip("_")
    if not prefix:  # two such exports may meet in one program
        return f"model_{hashlib.blake2b(ascii(name).encode(), digest_size=4).hexdigest()}"
    return prefix if prefix[0].isalpha() else f"model_{prefix}"


def _manifest(
    program: ExportedProgram, prefix: str, library: str, names: list[str], file: weights.WeightsFile
) -> dict[str, Any]:
    def described(port: Port) -> dict[str, object]:
        shape = [size if isinstance(size, int) else str(size) for size in port.sizes]
        return {"name": port.name, "dtype": abi.dtype_name(port.dtype), "shape": shape}

    machine = program.variants[0].machine
    facts = {
        "firesteel": VERSION,
        "model": program.name,
        "target": f"{machine.system.name}-{machine.architecture}",
        "variants": [{"instruction_set": processors.instruction_set(each.machine)} for each in program.variants],
        "prefix": prefix,
        "library": library,
        "files": names,
        "weights": {"file": abi.WEIGHTS_FILE, "id": file.id, "bytes": file.size},
        "sizes": [{"name": size.name, "min": size.low, "max": size.high} for size in program.sizes],
        "conditions": [condition.text for condition in program.conditions],
        "inputs": list(map(described, program.inputs)),
        "outputs": list(map(described, program.outputs)),
        "states": [described(state.port) for state in program.states],
    }
    digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=16)
    for variant in program.variants:
        digest.update(variant.image.code)
    return {"kind": KIND, "format": abi.FORMAT, "id": digest.hexdigest(), **facts}


def _render(template: str, manifest: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = _comment
    dtypes = {abi.dtype_name(dtype): code for dtype, code in abi.DTYPE_CODES.items()}
    numbers = {"dtypes": dtypes, "statuses": list(abi.Status), "max_rank": abi.MAX_RANK, "functions": list(linking.API)}
    return environment.get_template(template).render(manifest, **numbers)


def _comment(text: str) -> str:
    """Quote the user's text in ASCII that can neither end a C comment, nor start one, nor form a trigraph."""
    escape = lambda found: f"\\u{ord(found[0]):04x}"
    return re.sub(r"(?<=\*)/|/(?=\*)|(?<=\?)\?", escape, json.dumps(text))
