"""What shares a kernel, what is stored, and in which layout."""

import math

import pytest
import torch
import torch.nn.functional as F
from loop_harness import compiled, kernels_in, only, programs
from torch import nn

import firesteel
from firesteel.loops import ir
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.printer import format_fusion, format_program


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(program, op):
    launches = [step.epilogue if isinstance(step, ir.Contract) else step for step in program.steps]
    bodies = [statements(launch.kernel.body) for launch in launches if isinstance(launch, ir.Launch)]
    return sum(getattr(statement, "op", None) == op for body in bodies for statement in body)


def chain(x, y):
    z = F.gelu(x) * torch.sigmoid(y) + y
    return (z * torch.rsqrt(z.square().mean(-1, keepdim=True) + 1e-6)).softmax(-1)


def rotary(x, y):
    first, second = (x * y).chunk(2, -1)
    return x * y.cos() + torch.cat([-second, first], -1)


ONE_KERNEL = {
    "pointwise and views": lambda x, y: (x.T.exp() + y.T).reshape(4, -1)[1:, ::2].flip(0),
    "softmax between neighbours": lambda x, y: (x * 0.5 + y).softmax(-1) * y,
    "layer norm between neighbours": lambda x, y: F.layer_norm(x + y, [40], y[0], y[1]).relu(),
    "softmax of columns": lambda x, y: (x + y).softmax(0),
    "norm, gate and softmax": chain,
    "a stored value on the way": lambda x, y: (z := x + y, F.rms_norm(z, [40])),
    "sibling reductions": lambda x, y: ((x * y).sum(0), x.sum(0)),
    "sibling elements": lambda x, y: (x.sin() * y, x.cos()),
    "an extreme and its place": lambda x, y: x.max(1),
    "indices that are positions": lambda x, y: x[torch.arange(11) + 1] * y[1:],
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_temporary(name):
    program = only(compiled(ONE_KERNEL[name], (torch.randn(12, 40), torch.randn(12, 40))))
    assert (len(program.steps), program.arena_bytes) == (1, 0), format_program(program)


def test_the_pieces_of_a_concatenation_are_not_stored():
    program = only(compiled(rotary, (torch.randn(12, 40), torch.randn(12, 40))))
    assert len(program.steps) == 1


def test_a_gather_fuses_into_the_norm_that_reads_it():
    def embed(table, ids):
        return F.layer_norm(table[ids] + table[0], [24])

    check, kernel = only(compiled(embed, (torch.randn(9, 24), torch.randint(9, (3, 5))))).steps
    assert isinstance(check.kernel.body[-1], ir.Check) and len(kernel.kernel.loops) == 1


def test_costly_work_is_done_once():
    x = torch.randn(16, 16)
    assert count(only(compiled(chain, (x, x + 1))), "erf") == 1
    assert count(only(compiled(lambda x: x.exp() + x.exp().T, (x,))), "exp") == 1
    broadcast = only(compiled(lambda x: x[0].tanh() * x, (x,)))
    assert [len(launch.kernel.loops) for launch in broadcast.steps] == [1, 2]


def test_bias_activation_and_residual_are_the_epilogue_of_a_gemm():
    def block(x, w, b):
        return F.gelu(F.linear(x, w, b)) + x

    (step,) = only(compiled(block, (torch.randn(2, 5, 32), torch.randn(32, 32) / 6, torch.randn(32)))).steps
    assert isinstance(step, ir.Contract)


def test_a_recurrent_step_is_a_gemm_and_one_kernel_and_steps_share_their_code():
    def recur(steps, weight):
        h = c = torch.zeros_like(steps[0])
        for x in steps:
            i, f, g, o = F.layer_norm(torch.cat([x, h], -1) @ weight, [64]).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h

    program = only(compiled(recur, (torch.randn(12, 3, 16), torch.randn(32, 64)), evaluated=True, atol=1e-4, rtol=0))
    assert len(program.steps) == 2 * 12 + 1
    assert len({launch.kernel for launch in kernels_in(program)}) == 4


def test_a_convolutional_network_stays_channels_last():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    net = nn.Sequential(*block(3, 16), nn.MaxPool2d(3, 2, 1), *block(16, 16), *block(16, 32), nn.AdaptiveAvgPool2d(1))
    program = only(compiled(net.eval().requires_grad_(False), (torch.randn(2, 3, 12, 12),), evaluated=True))
    convolutions = [step for step in program.steps if isinstance(step, ir.Contract)]
    assert [step.operands[0].strides[1] for step in convolutions[1:]] == [1, 1]
    written = [p.buffer for k in kernels_in(program) for p, own in zip(k.pointers, k.kernel.pointers) if own.written]
    # Pooling and each of the three borders take one kernel. No activation is transposed.
    assert len([buffer for buffer in written if len(buffer.sizes) == 4 and buffer.sizes[2] > 3]) == 4


def test_attention_and_its_gradients_are_written_as_the_next_gemm_reads_them():
    def attend(x, w):
        q, k, v = ((x @ each).unflatten(-1, (2, 16)).transpose(1, 2) for each in w)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ w[0]

    arguments = torch.randn(2, 9, 32, requires_grad=True), torch.randn(3, 32, 32) / 6
    forward, backward = compiled(attend, arguments, evaluated=True, atol=1e-4, rtol=0)
    copies = [k for p in (forward, backward) for k in kernels_in(p) if len(k.kernel.body) == 2 and len(k.pointers) == 2]
    assert not [launch for launch in copies if launch.pointers[0].buffer.storage is ir.Storage.ARENA]


def test_the_backward_of_a_norm_is_one_kernel_for_rows_and_one_for_columns():
    arguments = [torch.randn(shape, requires_grad=True) for shape in [(12, 40), (40,), (40,)]]
    _, backward = compiled(lambda x, w, b: F.layer_norm(x, [40], w, b), arguments)
    assert len(backward.steps) == 2


def test_an_optimizer_step_is_one_kernel_for_each_weight():
    def step(weight, gradient, mean, square):
        mean.lerp_(gradient, 0.1)
        square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        weight.mul_(0.999).addcdiv_(mean, square.sqrt() + 1e-8, value=-0.01)

    program = only(compiled(step, [torch.rand(7, 9) for _ in range(4)]))
    assert (len(kernels_in(program)), program.arena_bytes) == (1, 0)


def test_random_draws_go_ahead_of_one_native_run():
    def noisy(x):
        return F.dropout(F.dropout(x.exp(), 0.5).softmax(1) @ x, 0.25)

    x, fast = torch.randn(9, 9), firesteel.compile(noisy, fullgraph=True)
    with programs() as made:
        torch.manual_seed(0)
        got = fast(x)
    torch.manual_seed(0)
    torch.testing.assert_close(got, noisy(x))
    assert [type(step) for step in only(made).steps] == [ir.Call, ir.Call, ir.Launch, ir.Contract]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def long(x):
        for turn in range(400):
            x = (x * 0.9 + turn % 3).tanh()
        return x

    program = only(compiled(long, (torch.randn(5),), evaluated=True))
    assert 1 < len(program.steps) < 40


def test_an_operator_that_is_left_to_aten_says_why():
    report = firesteel.explain(lambda x: x.mode().values + x.to(torch.float8_e5m2).float())(torch.randn(5))
    assert "aten.mode" in str(report) and "it has no lowering" in str(report)
    assert "kernels do not take this dtype" in str(report)


def test_a_program_prints_its_kernels_and_steps():
    program = only(compiled(lambda x: x.exp().sum(1), (torch.randn(3, 5),)))
    text = format_program(program)
    assert format_fusion(program).startswith("kernel0: exp, sum  # test_fusion.py:")
    assert "parallel i0 < 3:\n        for j0 < 5:\n            v0: f32 = p0[5*i0 + j0]" in text
    assert "kernel0(x0, t0)  # test_fusion.py:" in text


def test_a_window_larger_than_its_image_takes_an_iteration_for_each_pixel_only():
    program = only(compiled(lambda x: F.avg_pool2d(x, 1280, ceil_mode=True), [torch.randn(2, 3, 7, 7)]))
    loops = [
        loop
        for each in statements(kernels_in(program)[0].kernel.body)
        if isinstance(each, ir.SerialLoop)
        for loop in each.loops
    ]
    assert math.prod(loop.extent for loop in loops) == 49
