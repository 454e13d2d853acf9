"""C programs link with an export, and use it well and badly. `client.c` has the checks themselves."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import handmade
import pytest
import toolchains

from firesteel.exporting.library.abi import Status

HERE = Path(__file__).parent
CHECKS = "describes runs keeps_states_apart meets_another_export refuses serves_many_threads forks".split()


class Client(NamedTuple):
    toolchain: toolchains.Toolchain
    program: Path
    lookup: Path
    doubled: Path

    def load(self, *folders, runner=None):
        toolchain = self.toolchain._replace(runner=runner or self.toolchain.runner)
        lines = (line.split(" ", 1) for line in toolchain.run(self.program, "load", *folders).splitlines())
        return [(Status(int(status)), text) for status, text in lines]


@pytest.fixture(scope="module", params=toolchains.ALL)
def client(request, tmp_path_factory):
    root, toolchain = tmp_path_factory.mktemp("client"), request.param
    lookup = handmade.write(root / "lookup", toolchain.target)
    doubled = handmade.write(root / "doubled", toolchain.target, 2 * handmade.TABLE)
    return Client(toolchain, toolchain.build(HERE / "client.c", root / "client", lookup, doubled), lookup, doubled)


@pytest.mark.parametrize("check", CHECKS)
def test_the_client(client, check):
    if check == "forks" and client.toolchain.runner:
        pytest.skip("Windows cannot fork, and qemu cannot start a thread in the child of a process that has some")
    assert set(client.toolchain.run(client.program, check, client.lookup, client.doubled).split()) == {"ok"}


def test_bad_weights_are_refused(client, tmp_path):
    whole = (client.lookup / "weights.safetensors").read_bytes()
    flip = lambda at: whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
    cases = [
        (b"", Status.BAD_WEIGHTS, "cut short: it has 0 bytes"),
        (whole[:40], Status.BAD_WEIGHTS, "cut short: it has 40 bytes"),
        (whole[:-1], Status.BAD_WEIGHTS, f"it has {len(whole) - 1} bytes, and should have {len(whole)}"),
        (whole + bytes(64), Status.BAD_WEIGHTS, "should have"),
        (bytes(len(whole)), Status.BAD_WEIGHTS, "is not the weights file of an export"),
        (whole.replace(b'format":"1"', b'format":"12"'), Status.NEWER_FORMAT, "has format 12, which is newer"),
        *((flip(at), Status.BAD_WEIGHTS, "its checksum is wrong") for at in (0, 200, 4096, len(whole) - 1)),
    ]
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (data, _, _) in zip(folders, cases):
        folder.mkdir()
        (folder / "weights.safetensors").write_bytes(data)
    (tmp_path / "weights.safetensors").mkdir()
    *outcomes, (of_a_folder, _) = client.load(*folders, tmp_path)
    assert of_a_folder is Status.UNREADABLE_FILE and len(outcomes) == len(cases)
    for (status, text), (_, wanted, phrase) in zip(outcomes, cases):
        assert status is wanted and phrase in text, text


def test_a_library_can_be_unloaded(client, tmp_path):
    flags = ["-Wno-pedantic"]  # ISO C has no way to call what `dlsym` gives
    program = client.toolchain.build(HERE / "unloads.c", tmp_path / "unloads", flags=flags)
    library = json.loads((client.lookup / "manifest.json").read_text())["library"]
    client.toolchain.run(program, client.lookup / library, client.lookup)


PROCESSORS = {
    "linux-x86_64": (
        "qemu-x86_64",
        {"Haswell": "avx2", "Haswell,-xsave": None, "Haswell,-bmi2": None, "core2duo": None},
    ),
    "linux-aarch64": ("qemu-aarch64", {"cortex-a76": "neon+dotprod", "cortex-a53": "neon"}),
}


def test_the_variant_suits_the_processor(client):
    emulator, variants = PROCESSORS.get(client.toolchain.target, ("", {}))
    if not shutil.which(emulator):
        pytest.skip("needs qemu-user")
    for cpu, variant in variants.items():
        [(status, text)] = client.load(client.lookup, runner=(*(client.toolchain.runner or [emulator]), "-cpu", cpu))
        if variant:
            assert (status, text) == (Status.OK, variant)
        else:
            assert status is Status.UNSUPPORTED_PROCESSOR and text.endswith("sets: avx512+avx512vnni, avx2")


def test_binutils_find_nothing_amiss(client, tmp_path):
    tool = lambda name: client.toolchain.compiler.replace("musl-", "").replace("gcc", name)
    [library] = [*client.lookup.glob("*.so"), *client.lookup.glob("*.dll")]
    done = subprocess.run([tool("objdump"), "--private-headers", library], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split() for line in done.stdout.splitlines() if line.strip()]
    if library.suffix == ".dll":
        needed = {row[-1] for row in rows if row[:2] == ["DLL", "Name:"]}
        assert needed == {"kernel32.dll", "ucrtbase.dll", "api-ms-win-core-synch-l1-2-0.dll"}
        assert ["DYNAMIC_BASE"] in rows and ["NX_COMPAT"] in rows
    else:
        assert {row[1] for row in rows if row[0] == "NEEDED"} == {"libc.so.6", "libm.so.6", "libpthread.so.0"}
        segments = [(first[0], second[-1]) for first, second in zip(rows, rows[1:]) if second[0] == "filesz"]
        assert [flags for kind, flags in segments if kind in ("LOAD", "STACK")] == ["r--", "r-x", "rw-", "rw-"]
        assert ["SONAME", "liblookup.so"] in rows and "TEXTREL" not in done.stdout

    # Packagers strip what they ship.
    stripped = shutil.copytree(client.lookup, tmp_path / "lookup")
    subprocess.run([tool("strip"), stripped / library.name], check=True)
    program = client.toolchain.build(HERE / "client.c", tmp_path / "client", stripped, client.doubled)
    assert client.toolchain.run(program, "runs", stripped).split() == ["ok"]
