"""Products of codes, on each instruction set. An instruction that this processor lacks is emulated in LLVM IR."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from gemm_harness import HOST, TARGETS, assembly, compiled, inner_loop, lowered, random, with_mmla
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loop_evaluator import evaluate
from native_harness import fenced, thread_count
from torch import int8, uint8
from torch.fx.experimental import proxy_tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from firesteel.llvm import dot_products, machine
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.loops import ir
from firesteel.options import Options
from firesteel.report.counters import counts
from firesteel.runtime.ops import quantized
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.gemm import autotune, microkernel
from firesteel.targets.cpu.gemm.packing import PackedLayout

slow = partial(pytest.param, marks=pytest.mark.slow)


def as_node(function):
    """Have the harness record a call of `function`, and not what it calls."""

    def call(*args, **kwargs):
        if (mode := proxy_tensor.get_proxy_mode()) is None:
            return function(*args, **kwargs)
        with proxy_tensor.disable_proxy_modes_tracing():
            result = function(*args, **kwargs)
        operands = tree_map_only(torch.Tensor, mode.tracer.unwrap_proxy, (args, kwargs))
        proxy = mode.tracer.create_proxy("call_function", function, *operands)
        return proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=mode.tracer)

    return call


quantized_mm, quantized_convolution = as_node(quantized.quantized_mm), as_node(quantized.quantized_convolution)


def emulated(b, name, dtype, lanes, *operands, real=IRBuilder.intrinsic):
    """`vpdpbusd` as Intel's manual defines it, and AVX-512's other multiplications as two of AVX2's."""
    if "vpdpbusd" in name:
        sums, unsigned, signed = operands
        for byte in range(4):
            sums += (unsigned >> 8 * byte & 255) * (signed << 24 - 8 * byte >> 24)
        return sums
    for names in (dot_products.PMADDUBSW, dot_products.PMADDWD):
        if name == names[64]:
            low, high = (real(b, names[32], dtype, lanes // 2, *each) for each in zip(*map(b.halves, operands)))
            return b.shuffle(low, high, range(lanes))
    return real(b, name, dtype, lanes, *operands)


# The instruction that takes 8-bit codes, and the width.
X86 = {"avx2": ("vpmaddwd", 0), "avx512": ("vpmaddwd", 1), "avx-vnni": ("vpdpbusd", 0), "avx512-vnni": ("vpdpbusd", 1)}
QUICK = ["avx2", "avx512-vnni"] if HOST.is_x86 else ["neon", "i8mm"]
ALL = [*QUICK, *(slow(name) for name in (*X86, "i8mm") if HOST.is_x86 and name not in QUICK)]


@pytest.fixture(params=ALL)
def target(request, monkeypatch):
    if request.param == "i8mm":
        return with_mmla(monkeypatch)
    if not HOST.is_x86:
        if "dotprod" not in HOST.features:
            pytest.skip("this processor has no integer dot product")
        return replace(HOST, features=HOST.features - {"i8mm"})
    instruction, width = X86[request.param]
    target, rows = TARGETS[width], microkernel.MICROKERNELS
    is_native = "avx512bw" in HOST.features or not width
    if instruction != "vpdpbusd":
        rows = [row for row in rows if row.name != "vpdpbusd"]
    elif is_native := is_native and not HOST.features.isdisjoint({"avx512vnni", "avxvnni"}):
        target = replace(HOST, name=target.name, vector_bytes=target.vector_bytes, registers=target.registers)
    else:
        rows = [replace(row, features=()) if row.name == "vpdpbusd" else row for row in rows]
    monkeypatch.setattr(microkernel, "MICROKERNELS", rows)
    if not is_native:
        monkeypatch.setattr(IRBuilder, "intrinsic", emulated)
        monkeypatch.setattr(dot_products, "_in_order", lambda sums: sums)  # its assembly needs a real register
    return target


def codes(*sizes, dtype=int8, bits=8):
    """Random codes. The first rows are each extreme throughout, and both in turn."""
    low, high = (0, 255) if dtype == uint8 else (-(1 << bits - 1), (1 << bits - 1) - 1)
    values = torch.randint(low, high + 1, sizes, generator=torch.Generator().manual_seed(sum(sizes)), dtype=dtype)
    rows = values.view(-1, sizes[-1])
    rows[:1], rows[1:2], rows[2:3, ::2], rows[2:3, 1::2] = low, high, low, high
    return values


def powers_of_two(*sizes, dtype=torch.float32):
    """Scales that keep small sums exact in float32."""
    return torch.exp2(random(*sizes).round().clamp(-1, 1)).to(dtype)


def run_natively(function, inputs, target, *others, rtol=0.0, **settings):
    """Compile for `inputs`, and compare on them and on each of `others`. The result is the compiled function."""
    run = compiled(function, inputs, target=target, **settings)
    assert not [step for step in run.program.steps if isinstance(step, ir.Call)]
    for each in (inputs, *others):
        with thread_count(2):
            (got,), want = run(*map(fenced, each)), function(*each)
        torch.testing.assert_close(got, want, rtol=0, atol=rtol * want.nan_to_num().abs().max(), equal_nan=True)
    return run


def exact_product(x, weights):
    return torch._int_mm(x, weights) if proxy_tensor.get_proxy_mode() else (x.double() @ weights.double()).long().int()


ROWS = 1, 2, 7, 9, 29, 200  # which reach each algorithm and each height of tile


def for_any_rows(function, inputs_of, target, **settings):
    """One kernel for a symbolic number of rows."""
    inputs = inputs_of(13)
    static = {size for each in inputs for size in each.shape} - {13}
    return run_natively(function, inputs, target, *map(inputs_of, ROWS), symbolic=True, static=static, **settings)


@pytest.mark.parametrize("dtype", [int8, slow(uint8)])
@pytest.mark.parametrize("layout", ["constant", "columns", slow("rows")])
def test_sums_are_exact_at_the_extremes(dtype, layout, target):
    weights = codes(83, 4500).T  # deeper than one block, and with a ragged edge
    if layout == "constant":
        for_any_rows(lambda x: exact_product(x, weights), lambda rows: [codes(rows, 4500, dtype=dtype)], target)
    else:
        weights = weights.contiguous() if layout == "rows" else weights
        for_any_rows(exact_product, lambda rows: [codes(rows, 4500, dtype=dtype), weights], target)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(5, 67, 1), slow(1, 1, 1), slow(70, 3, 2), slow(24, 130, 96), slow(1, 4, 300)]
)
def test_any_sizes_and_strides_will_do(rows, depth, columns, target):
    run_natively(exact_product, [codes(rows, depth + 3)[:, 1:-2], codes(columns, depth + 1)[:, 1:].T], target)


@pytest.mark.parametrize(("dtype", "bits"), [(uint8, 8), slow(int8, 8), slow(int8, 4), slow(uint8, 4)])
def test_sums_too_long_for_int32_stay_right(dtype, bits, target):
    weights, ones = codes(3, 140_000, bits=bits), torch.ones(3, 1)
    run_natively(lambda x: quantized_mm(x, ones, weights, ones, bits=bits), [codes(3, 140_000, dtype=dtype)], target)


@pytest.mark.parametrize(
    ("dtype", "bits", "group", "grouped"),
    [
        (int8, 4, 64, "both"),
        slow(int8, 8, 64, "left"),
        slow(int8, 4, 32, "right"),
        slow(uint8, 4, 32, "both"),
        slow(int8, 4, 192, "neither"),
        slow(int8, 4, 12, "both"),
        slow(uint8, 8, 96, "right"),
    ],
)
def test_each_group_is_summed_exactly(dtype, bits, group, grouped, target):
    weights = codes(70, 192, bits=bits)
    scales = powers_of_two(70, 192 // group if grouped in ("right", "both") else 1, dtype=torch.bfloat16)
    groups = 192 // group if grouped in ("left", "both") else 1
    inputs_of = lambda rows: [codes(rows, 192, dtype=dtype), powers_of_two(rows, groups)]
    function = lambda x, x_scales: quantized_mm(x, x_scales, weights, scales, bits=bits)
    program = for_any_rows(function, inputs_of, target).program
    # One packed copy serves all rows, and is no larger than the codes but for the padding of its last panel.
    held = sum(each.nbytes for each in program.constants.values())
    assert held < 2 * (weights.numel() * (bits if group % 32 == 0 else 8) // 8 + scales.nbytes)


@pytest.mark.parametrize(
    ("is_float", "bits", "groups", "is_constant"),
    [
        (True, 4, 66, True),
        slow(False, 8, 1, False),
        slow(True, 8, 1, False),
        slow(True, 8, 1, True),
        slow(True, 8, 33, True),
        slow(True, 4, 66, False),
        slow(False, 4, 66, True),
        slow(False, 8, 1, True),
    ],
)
def test_zero_points_and_float_inputs(is_float, bits, groups, is_constant, target):
    weight = [codes(96, 4224, bits=bits), random(96, groups), random(96, groups) * 3]

    def function(x, x_scales, x_zeros, *given):
        weights, scales, zeros = given or weight
        x_scales, x_zeros = (None if is_float else x_scales), (None if is_float or groups > 1 else x_zeros)
        return quantized_mm(x, x_scales, weights, scales, bits=bits, zeros=zeros, x_zeros=x_zeros)

    def inputs_of(rows):
        x = random(rows, 4224) if is_float else codes(rows, 4224, dtype=uint8)
        return [x, random(rows, 1), torch.full((rows, 1), 120), *([] if is_constant else weight)]

    for_any_rows(function, inputs_of, target, rtol=1e-5)


@pytest.mark.parametrize("rows", [slow(1), 32, slow(150)])
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
def test_weights_alone_may_be_codes(rows, dtype):
    inputs = [random(rows, 208, dtype=dtype), codes(210, 208), random(210, dtype=dtype)]
    run_natively(torch._weight_int8pack_mm, inputs, HOST, rtol=1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(("bits", "groups", "is_constant"), [(4, 2, True), slow(8, 1, True), slow(8, 1, False)])
def test_each_row_chooses_an_expert(bits, groups, is_constant, target):
    weight = [codes(5, 70, 128, bits=bits), powers_of_two(5, 70, groups)]

    def function(x, x_scales, experts, *given):
        return quantized_mm(x, x_scales, *(given or weight), bits=bits, experts=experts)

    def inputs_of(rows):
        experts = torch.arange(rows).float().log1p().mul(1.5).long() % 5  # in runs that grow
        return [codes(rows, 128), powers_of_two(rows, groups), experts, *([] if is_constant else weight)]

    run = for_any_rows(function, inputs_of, target)
    x, x_scales, experts, *given = inputs_of(3)
    with pytest.raises(RuntimeError):
        run(x, x_scales, experts + (1 << 40), *given)


@pytest.mark.parametrize(
    ("dtype", "image", "filters", "stride", "padding", "dilation", "groups"),
    [
        (int8, (2, 24, 9, 7), (70, 24, 3, 3), 1, 1, 1, 1),
        slow(uint8, (1, 600, 7, 7), (20, 600, 3, 3), 1, 1, 1, 1),
        slow(uint8, (2, 16, 11, 11), (33, 16, 1, 1), 2, 0, 1, 1),
        slow(int8, (3, 64, 1, 1), (40, 64, 1, 1), 1, 0, 1, 1),
        slow(int8, (1, 64, 20, 20), (3, 64, 1, 1), 1, 0, 1, 1),
        slow(int8, (2, 36, 50), (21, 12, 5), 3, 2, 2, 3),
        slow(int8, (1, 3, 12, 12), (16, 3, 5, 5), 2, 2, 1, 1),
        slow(uint8, (1, 16, 6, 6), (16, 8, 3, 3), 1, 1, 1, 2),
    ],
)
@pytest.mark.parametrize("is_constant", [True, slow(False)])
def test_convolutions_are_exact(dtype, image, filters, stride, padding, dilation, groups, is_constant, target):
    weights, scales, rank = codes(*filters), powers_of_two(filters[0], 1), len(image) - 2
    settings = {"stride": [stride] * rank, "padding": [padding] * rank, "dilation": [dilation] * rank, "groups": groups}

    def function(x, x_scales, given=weights):
        return quantized_convolution(x, x_scales, given, scales, **settings).relu()

    inputs = [codes(*image, dtype=dtype), powers_of_two(image[0], 1), *([] if is_constant else [weights])]
    run_natively(function, inputs, target)


@st.composite
def products(draw):
    """A call of `quantized_mm` with any of its arguments, and which of its tensors are inputs."""
    rows, columns = draw(st.sampled_from([1, 2, 5, 8, 11, 50, 197])), draw(st.integers(1, 200))
    group, groups = draw(st.sampled_from([1, 6, 32, 64, 100])), draw(st.sampled_from([1, 3, 70]))
    dtype, bits = draw(st.sampled_from([int8, uint8, torch.float32])), draw(st.sampled_from([4, 8]))
    experts, depth = draw(st.sampled_from([(), (1,), (3,)])), group * groups
    turned = lambda tensor: tensor.mT.contiguous().mT if draw(st.booleans()) else tensor
    some = lambda *sizes: turned(random(*sizes, draw(st.sampled_from([1, groups]))))
    left = {"x": turned(random(rows, depth) if dtype.is_floating_point else codes(rows, depth, dtype=dtype))}
    right = {"codes": turned(codes(*experts, columns, depth, bits=bits)), "scales": some(*experts, columns)}
    if not dtype.is_floating_point:
        left["x_scales"] = some(rows)
    for side, scales, zeros in (left, "x_scales", "x_zeros"), (right, "scales", "zeros"):
        if scales in side and draw(st.booleans()):
            side[zeros] = side[scales].flip(-2).round().to(draw(st.sampled_from([int8, torch.float32])))
    if experts:
        left["experts"] = torch.arange(rows) // draw(st.integers(1, 30)) % experts[0]
    inputs, constants = (left, right) if draw(st.booleans()) else (left | right, {})
    return inputs, {"x_scales": None, "bits": bits, **constants}


@pytest.mark.slow
@settings(suppress_health_check=list(HealthCheck))
@given(products(), st.sampled_from([1, 2, 5]))
def test_any_product_matches_its_definition(target, product, threads):
    inputs, others = product
    function = lambda *tensors: quantized_mm(**others | dict(zip(inputs, tensors)))
    program, _ = lowered(function, list(inputs.values()), target=target)
    assert not any(isinstance(step, ir.Call) for step in program.steps)
    with thread_count(threads):
        (got,) = compile_program(program, Options(), target).load()(*map(fenced, inputs.values()))
    want = function(*inputs.values())
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * max(want.abs().max(), 1))


@pytest.mark.slow
def test_autotuning_takes_codes(target, monkeypatch):
    monkeypatch.setattr(autotune, "SECONDS", 0)
    weights, before = codes(130, 400).T, counts["tuned_gemms"]
    run_natively(lambda x: exact_product(x, weights), [codes(30, 400)], target, options=Options(mode="max-autotune"))
    assert counts["tuned_gemms"] == before + 1


def test_scales_bias_activation_and_residual_are_the_epilogue_and_a_norm_is_the_consumer(target):
    weights, scales, bias = codes(64, 32), random(64, 1), random(64)

    def function(x, x_scales, residual):
        return F.layer_norm((quantized_mm(x, x_scales, weights, scales, bits=8) + bias).relu() + residual, [64])

    with thread_count(2):
        run = run_natively(function, [codes(1600, 32), random(1600, 1), random(1600, 64)], target, rtol=1e-5)
    *_, gemm = run.program.steps
    assert isinstance(gemm, ir.Contract) and gemm.consumer


@pytest.mark.parametrize("is_constant", [True, slow(False)])
def test_the_rows_may_depend_on_data_and_be_none(is_constant):
    weight = [codes(20, 64), powers_of_two(20, 1)]

    def function(x, chosen, *given):
        rows = x[chosen]
        return quantized_mm(rows, rows[:, :1].float(), *(given or weight), bits=8)

    inputs_of = lambda count: [codes(30, 64), torch.arange(30) < count, *([] if is_constant else weight)]
    program, arguments = lowered(function, inputs_of(3), symbolic=True, static=(1, 20, 30, 64))
    assert any(isinstance(step, ir.Contract) for step in program.steps)
    run = compile_program(program, Options()).load()
    for inputs in map(inputs_of, (0, 1, 30)):
        torch.testing.assert_close(run(*arguments(inputs))[0], function(*inputs))


def test_the_contractions_mean_what_the_loop_ir_says(target):
    weights, scales, filters = codes(2, 5, 64, bits=4), powers_of_two(2, 5, 2), codes(5, 12, 2)

    def function(x, x_scales, experts):
        grouped = quantized_mm(x, x_scales, weights, scales, bits=4, zeros=scales, experts=experts)
        settings = {"stride": [1], "padding": [1], "dilation": [1], "groups": 1}
        convolved = quantized_convolution(
            x[:, :48].view(3, 12, 4), x_scales[:, :1], filters, scales[0, :, :1], **settings
        )
        return grouped, convolved, exact_product(x, weights[0].T)

    inputs = [codes(3, 64), powers_of_two(3, 2), torch.tensor([1, 0, 1])]
    assert all(map(torch.equal, evaluate(lowered(function, inputs, target=target)[0], inputs), function(*inputs)))


def test_without_an_instruction_codes_are_multiplied_as_floats(monkeypatch):
    floats = [row for row in microkernel.MICROKERNELS if row.left.is_floating_point]
    monkeypatch.setattr(microkernel, "MICROKERNELS", floats)
    weights, scales = codes(20, 64, bits=4), powers_of_two(20, 2)
    run_natively(lambda *x: quantized_mm(*x, weights, scales, bits=4), [codes(5, 64), powers_of_two(5, 1)], HOST)


@given(st.sampled_from([int8, uint8]), st.sampled_from([1, 2, 4]), st.sampled_from([4, 8]), st.data())
def test_packed_codes_can_be_unpacked(dtype, kr, bits, data):
    batch, columns, steps, kc = (data.draw(st.integers(1, most)) for most in (2, 40, 5, 6))
    layout = PackedLayout(uint8 if bits == 4 else dtype, kr, 16, 2 * kr * kc, 8 // bits)
    weights = codes(batch, columns, 2 * kr * steps, bits=bits)
    packed = layout.pack_tensor(weights.mT[:, None]).clone(memory_format=torch.contiguous_format)
    before = packed.clone()
    assert torch.equal(layout.unpack_tensor(packed, sizes=weights.shape, dtype=int8), weights)
    assert torch.equal(packed, before)


# The real instructions' assembly


def having(name, *features):
    return replace(machine.GENERIC[name], features=machine.GENERIC[name].features | set(features))


VNNI = having("avx512", "avx512vnni")


def integer_loop(target, instruction, rows, dtype=int8, bits=8, groups=1):
    weights, scales = codes(256, 256, bits=bits), torch.ones(256, groups)
    inputs = codes(rows, 256, dtype=dtype), torch.ones(rows, groups)
    return inner_loop(assembly(lambda *x: quantized_mm(*x, weights, scales, bits=bits), inputs, target), instruction)


@pytest.mark.parametrize(
    ("target", "instruction", "sums", "settings"),
    [
        (VNNI, r"vpdpbusd.*zmm", 24, {}),
        (VNNI, r"vpdpbusd.*zmm", 24, {"bits": 4, "groups": 4}),
        slow(replace(VNNI, cpu="znver4"), r"vpdpbusd.*zmm", 24, {}),
        slow(replace(VNNI, cpu="sapphirerapids"), r"vpdpbusd.*zmm", 24, {"groups": 4}),
        (having("avx2", "avxvnni"), r"\{vex\}\s+vpdpbusd.*ymm", 12, {}),
        (having("avx2"), r"vpmaddwd.*ymm", 8, {}),
        (having("avx2"), r"vpmaddubsw.*ymm", 8, {"bits": 4, "groups": 4}),
        slow(having("avx512"), r"vpmaddwd.*zmm", 24, {}),
        slow(having("avx512"), r"vpmaddubsw.*zmm", 24, {"bits": 4, "groups": 4}),
        (having("neon", "dotprod"), r"sdot", 24, {}),
        slow(having("neon", "dotprod"), r"udot", 24, {"dtype": uint8}),
        (having("neon", "dotprod", "i8mm"), r"\bsmmla", 24, {}),
        slow(having("neon", "dotprod", "i8mm"), r"usmmla", 24, {"dtype": uint8}),
        slow(having("neon", "dotprod", "i8mm"), r"\bsmmla", 24, {"bits": 4, "groups": 4}),
    ],
)
def test_integer_sums_stay_in_registers(target, instruction, sums, settings):
    loop = integer_loop(target, instruction, 240, **settings)
    count = len(re.findall(instruction, loop))
    assert count == sums * 64 // target.registers
    assert not re.search(r"rsp|\[sp", loop), loop
    # Two loads in a cycle feed two multiplications, with room to spare.
    assert len(re.findall(r"\(%r|\[x", loop)) <= 0.85 * count, loop
    assert len(loop.splitlines()) < (3.2 if "vpmadd" in instruction else 2) * count, loop


@pytest.mark.parametrize("dtype", [int8, uint8])
def test_vpdpbusd_gets_the_unsigned_operand_first(dtype):
    """In AT&T's syntax the operands are: signed, unsigned, sums. The input's words are the ones that are broadcast."""
    broadcast, sums = set(), set()
    for line in integer_loop(VNNI, "vpdpbusd", 240, dtype).splitlines():
        registers = re.findall(r"%zmm\d+", line)
        if "vpdpbusd" in line:
            assert [each in broadcast for each in registers[:2]] == [dtype == int8, dtype == uint8], line
            sums.add(registers[2])
        elif registers:
            (broadcast.add if "vpbroadcastd" in line else broadcast.discard)(registers[-1])
    assert len(sums) == 24  # its latency of 5 cycles on two ports needs 10
