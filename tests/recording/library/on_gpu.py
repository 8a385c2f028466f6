"""Checks the toy library's results on a real GPU, in the ways that programs launch kernels."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from toy import kernels
from triton.tools.tensor_descriptor import TensorDescriptor

triton.set_allocator(
    lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda")
)


@triton.heuristics({"IS_EVEN": lambda given: given["count"] % 2 == 0})
@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["count"])
@triton.jit
def doubled(x, out, count, IS_EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)


def double(x):
    out = torch.empty_like(x)
    doubled[lambda given: (triton.cdiv(x.numel(), given["BLOCK"]),)](x, out, count=x.numel())
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return double(x)

    @staticmethod
    def backward(context, gradient):
        return double(gradient.contiguous())


def check_rows(count, columns, offset=0):
    x = torch.randn(count * columns + offset, device="cuda")[offset:].view(count, columns)
    out = torch.full((count, columns), torch.nan, device="cuda")
    kernels.rows[(count,)](x, out, None, columns, count, columns, 0.5)
    torch.testing.assert_close(out, (x * 2 + 3) * 0.5 / count)


def recorded():
    x = torch.randn(4096, device="cuda")
    for _ in range(50):
        check_rows(32, 256)
    assert torch.equal(double(x), 2 * x)

    source, out = torch.randn(64, 64, device="cuda"), torch.zeros(32, 32, device="cuda")
    kernels.described[(1,)](TensorDescriptor.from_tensor(source, [32, 32]), out, 32)
    assert torch.equal(out, source[:32, :32])
    kernels.scalars[(1,)](out, True, 3, 1 << 33, 1024.0, 2048.0, -float(1 << 33))
    assert out[0, 0] == 3072

    pinned = torch.ones(32, pin_memory=True)
    kernels.generic[(1,)]((pinned, 16), kernels.negated, tl.float16, "plain", num_ctas=2)
    torch.cuda.synchronize()
    assert pinned[0] == -1
    try:
        kernels.generic[(1,)](
            (torch.ones(32), 16), kernels.negated, tl.float16, "plain", num_ctas=2
        )
    except ValueError as error:
        assert "cpu tensor" in str(error)
    else:
        raise AssertionError("a CPU tensor was launched")


def captured():
    """The very first call of the kernel is inside the capture."""
    x, graph = torch.zeros(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = double(double(x))
    x.fill_(3)
    graph.replay()
    assert out.eq(12).all()


def unrecorded():
    for count, columns, offset in (1, 1, 0), (33, 256, 0), (7, 100, 0), (16, 256, 1), (1, 511, 3):
        check_rows(count, columns, offset)
    leaf = torch.randn(1000, device="cuda", requires_grad=True)
    Double.apply(leaf).sum().backward()
    assert leaf.grad.eq(2).all()

    def on_own_stream(count):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            for _ in range(50):
                x = torch.randn(2 * count, device="cuda")
                assert torch.equal(double(x), 2 * x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(on_own_stream, range(100, 108)))


def compiled():
    x = torch.randn(4096, device="cuda")
    for backend in "eager", "inductor":
        torch.compiler.reset()
        whole = torch.compile(lambda x: double(x + 1) + 1, fullgraph=True, backend=backend)
        torch.testing.assert_close(whole(x), 2 * x + 3)
    assert torch.equal(torch.compile(lambda x: torch.compiler.disable(double)(x + 0))(x), 2 * x)


for name in sys.argv[1:]:
    globals()[name]()
