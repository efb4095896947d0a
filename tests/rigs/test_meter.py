"""The meter's counts on kernels whose work is known, and the timing of a whole step."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _follow(values, out, STEP: tl.constexpr, HOPS: tl.constexpr):
    at = tl.arange(0, 32) * STEP
    for _ in tl.static_range(HOPS):
        at = tl.load(values + at)
    tl.store(out + tl.arange(0, 32), at)


def counts(emulator, blocks=1, step=1, hops=1):
    values = torch.arange(1024, dtype=torch.int32, device="cuda")
    with emulator.meter() as launches:
        _follow[blocks,](values, torch.empty_like(values), step, hops, num_warps=1)
    (launch,) = launches
    return launch


def test_it_counts_the_sectors_that_each_load_touches(emulator):
    assert [counts(emulator, step=step).bytes_asked for step in (1, 2, 8, 16)] == [128, 256, 1024, 1024]


def test_it_counts_instructions_for_all_blocks_and_for_the_longest(emulator):
    one, five = counts(emulator), counts(emulator, blocks=5)
    assert (one.name, five.blocks) == ("_follow", 5) and 3 <= one.instructions <= 12
    assert five.instructions == 5 * five.longest_block == 5 * one.instructions == sum(five.by_line.values())


def test_it_counts_the_loads_that_wait_for_each_other(emulator):
    assert [counts(emulator, hops=hops).chain for hops in (1, 4)] == [1, 4]


def test_a_timed_step_gets_what_it_read_from_the_device(emulator):
    from . import cuda

    values, seen = torch.arange(6.0, device="cuda"), []

    def step():
        chosen = values[values > 1]
        seen.append((len(chosen), chosen.sum().item(), (chosen[None] @ chosen[:, None]).shape, chosen.tolist()))

    (found,) = cuda.host_times({"step": step}, rounds=3).values()
    assert len(found.seconds) == 3 and found.kernels >= 3 and seen == [(4, 14, (1, 1), [2, 3, 4, 5])] * 7
