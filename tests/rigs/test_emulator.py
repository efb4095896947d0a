"""The emulator against kernels with known answers and planted faults. Nothing here comes from the product."""

import ctypes

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from .ptx.emulator import APPROXIMATIONS, ORDERS  # noqa: E402

every_order = pytest.mark.parametrize("order", ORDERS)


@pytest.fixture(autouse=True)
def _on_the_gpu(emulator):
    with torch.device("cuda"):
        yield


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + at, at < n, -float("inf")).to(tl.float32)
    mass = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * n + at, mass / tl.sum(mass), at < n)


@every_order
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_softmax(emulator, order, dtype):
    emulator.settings.order = order
    x = torch.randn(7, 1008).to(dtype)
    y = torch.empty_like(x)
    softmax[(7,)](x, y, 1008, 1024)
    torch.testing.assert_close(y, x.double().softmax(1).to(dtype))


@triton.jit
def tile(x, sums, maxima, scan, transposed, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i[:, None] * N + i[None, :])
    tl.store(sums + i, tl.sum(values, 0))
    tl.store(maxima + i, tl.argmax(values, 1))
    tl.store(scan + i[:, None] * N + i[None, :], tl.cumsum(values, 1))
    tl.store(transposed + i[:, None] * N + i[None, :], tl.trans(values))


@every_order
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16])
def test_reductions_scan_and_transpose(emulator, order, dtype):
    emulator.settings.order = order
    x = torch.randint(-30, 30, (32, 32)).to(dtype)
    outputs = x.new_empty(32), torch.empty(32, dtype=torch.int64), torch.empty_like(x), torch.empty_like(x)
    tile[(1,)](x, *outputs, 32)
    for found, expected in zip(outputs, (x.sum(0), x.argmax(1), x.cumsum(1), x.T), strict=True):
        assert torch.equal(found, expected.to(found.dtype))


@triton.jit
def atomics(x, histogram, largest, total, tickets, counter):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(x + at)
    tl.atomic_add(histogram + values % 10, 1)
    tl.atomic_max(largest, tl.max(values).to(tl.int64) - 2000)
    tl.atomic_add(total, tl.sum(values).to(tl.float32))
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_atomics(emulator):
    x, seen = torch.randint(0, 1000, (9 * 128,), dtype=torch.int32), []
    for emulator.settings.order in ORDERS:
        histogram, tickets, counter = (x.new_zeros(n) for n in (10, 9, 1))
        largest, total = torch.tensor(-(2**40)), torch.zeros(())
        atomics[(9,)](x, histogram, largest, total, tickets, counter)
        assert histogram.tolist() == (x % 10).bincount().tolist()
        assert (largest, total, sorted(tickets.tolist())) == (x.max() - 2000, x.sum(), list(range(9)))
        seen.append(tickets.tolist())
    assert seen[0] == list(range(9)) == seen[1][::-1] and seen[2] not in seen[:2]


@triton.jit
def arithmetic(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a / b, tl.exp(a), tl.log(b), tl.sqrt(b), tl.minimum(a, b), tl.maximum(a, b, tl.PropagateNan.ALL))
    results += (tl.floor(a), tl.erf(a), libdevice.atan2(a, b), libdevice.log1p(b), a.to(tl.bfloat16).to(a.dtype))
    for j in tl.static_range(len(results)):
        tl.store(out + j * N + i, results[j])


def test_arithmetic(emulator):
    x, y, out = 5 * torch.randn(256), 9 * torch.rand(256), torch.empty(11, 256)
    x[:5], y[3:7] = torch.tensor([torch.nan, torch.inf, -0.0, 1e30, 1e-40]), torch.tensor([0, 2, torch.nan, -1])
    a, b = x.double(), y.double()
    expected = a / b, a.exp(), b.log(), b.sqrt(), a.fmin(b), a.maximum(b), a.floor(), a.erf(), a.atan2(b), b.log1p()
    expected, found = torch.stack((*expected, x.bfloat16().double())).float(), {}
    for emulator.settings.approximation in APPROXIMATIONS:
        arithmetic[(1,)](x, y, out, 256)
        torch.testing.assert_close(out, expected, equal_nan=True, rtol=2e-6, atol=1e-7)
        found[emulator.settings.approximation] = (
            out[0, 7:].view(torch.int32) - expected[0, 7:].view(torch.int32)
        ).unique()
    assert [steps.tolist() for steps in found.values()] == [[0], [1, 2], [-2, -1], [-2, -1, 1, 2]]


@triton.jit
def lost_update(counter):
    tl.store(counter, tl.load(counter) + 1)


@triton.jit
def missing_barrier(scratch, out, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(scratch + i, i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + i, tl.load(scratch + (i ^ 127)))


def test_planted_races_show(emulator):
    counts = []
    for emulator.settings.order in ORDERS:
        counter = torch.zeros((), dtype=torch.int32)
        lost_update[(50,)](counter)
        counts.append(counter.item())
        for barrier in (False, True):
            scratch, out = torch.zeros(2, 128, dtype=torch.int32)
            missing_barrier[(1,)](scratch, out, barrier)
            assert (out.tolist() == list(range(127, -1, -1))) == barrier
    assert counts[0] == counts[1] == 50 > counts[2]


@triton.jit
def copy(x, y, shift, LIE: tl.constexpr):
    at = (tl.multiple_of(shift + 2, 4) if LIE else shift) + tl.arange(0, 512)
    tl.store(y + tl.arange(0, 512), tl.load(x + at))


def test_planted_bad_accesses():
    x, y = torch.arange(520.0), torch.empty(512)
    copy[(1,)](x, y, 2, True)
    assert torch.equal(y, x[4:516])
    with pytest.raises(RuntimeError, match=r"misaligned.*ld.global.v4.*test_emulator.py"):
        copy[(1,)](x, y, 3, True)
    copy[(1,)](x, y, 8, False)
    for shift in (9, -1):
        with pytest.raises(RuntimeError, match="outside the tensors"):
            copy[(1,)](x, y, shift, False)
    with pytest.raises(RuntimeError, match="refuses"):
        copy[(1, 65536)](x, y, 8, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bar.sync \t0;", "", "shared memory race"),
        ("%r0", "%r0", "shared access out of bounds"),
        ("ex2.approx.f32", "frob.f32", "unknown instruction `frob.f32"),
        ("%ctaid.x", "%smid", "unknown operand %smid"),
    ],
)
def test_sabotaged_ptx(emulator, old, new, message):
    x, y = torch.randn(2, 1008)
    kernel = softmax[(1,)](x, y, 1008, 1024)
    values = [ctypes.c_uint64(value) for value in (x.data_ptr(), y.data_ptr(), 1008, 0, 0)]
    shared = kernel.metadata.shared - 4 * (old == new)
    with pytest.raises((RuntimeError, NotImplementedError), match=message):
        ptx = kernel.asm["ptx"].replace(old, new)
        emulator.run(ptx, "softmax", (1, 1, 1), (128, 1, 1), shared, [ctypes.addressof(value) for value in values])


@triton.jit
def multiply_add(x, out):
    code: tl.constexpr = "{ .reg .f32 t; mul.f32 t, $2, $2; sub.f32 $0, t, $3; sub.f32 $1, $3, t; }"
    a, b = tl.inline_asm_elementwise(code, "=&f,=&f,f,f", [tl.load(x), tl.load(x + 1)], (tl.float32,) * 2, True, 1)
    tl.store(out, a)
    tl.store(out + 1, b)


def test_fusion(emulator):
    x, out = torch.tensor([1 + 2**-13, 1 + 2**-12]), torch.empty(2)
    for emulator.settings.fuse, residue in ((False, 0), (True, 2**-26)):
        multiply_add[(1,)](x, out)
        assert out.tolist() == [residue, -residue]


@triton.jit
def convert(x, y, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_and_every_tie(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (halves.float() + halves.roll(1).float()) / 2
    for x, to in ((halves, torch.float32), (ties, dtype), (ties.nextafter(ties * 2), dtype)):
        y = torch.empty_like(x, dtype=to)
        convert[(64,)](x, y, 1024)
        torch.testing.assert_close(y, x.to(to), rtol=0, atol=0, equal_nan=True)


@triton.jit
def integers(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a // b, a % b, a * b, a >> (b & 7), a << (b & 7), a // 7, (a >> 3) & 15, tl.abs(a), tl.sort(a))
    for j in tl.static_range(len(results)):
        tl.store(out + j * N + i, results[j])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers(dtype):
    a = torch.randint(-torch.iinfo(dtype).max, torch.iinfo(dtype).max, (256,), dtype=dtype)
    b, out = a.flip(0) >> 4 | 1, a.new_empty(9, 256)
    integers[(1,)](a, b, out, 256)
    expected = a.div(b, rounding_mode="trunc"), a.fmod(b), a * b, a >> (b & 7), a << (b & 7)
    expected += a.div(7, rounding_mode="trunc"), (a >> 3) & 15, a.abs(), a.sort().values
    assert torch.equal(out, torch.stack(expected))
