"""Data parallelism on a CPU: each lane, a thread with some of the cores, encodes its own clips.

The cores then need not wait for each other after every matmul.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import gcd

import torch
from torch import Tensor

_MAX_LANES = 4
# Lanes gain about this much, so a longer wait for the slowest would undo it.
_MAX_IMBALANCE = 1.07


def num_lanes() -> int:
    return gcd(torch.get_num_threads(), _MAX_LANES)


def in_lanes(encode: Callable[[list[int]], list[Tensor]], sizes: Sequence[int]) -> list[Tensor]:
    """`encode` the clips at all positions of `sizes`, without gradients; their order is kept."""
    lanes = _balanced(sizes)
    if len(lanes) == 1:
        return encode(lanes[0])
    num_threads = torch.get_num_threads()

    @torch.no_grad()
    def run(lane: list[int]) -> list[Tensor]:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(num_threads // len(lanes))
        return encode(lane)

    try:
        with ThreadPoolExecutor(len(lanes)) as pool:
            clips = [clip for encoded in pool.map(run, lanes) for clip in encoded]
    finally:
        torch.set_num_threads(num_threads)  # it is also the default of threads yet to start
    by_position = dict(zip((position for lane in lanes for position in lane), clips, strict=True))
    return [by_position[position] for position in range(len(sizes))]


def _balanced(sizes: Sequence[int]) -> list[list[int]]:
    """Each clip, the longest first, joins the emptiest lane."""
    count = num_lanes()
    while count > 1 and sizes:
        lanes: list[list[int]] = [[] for _ in range(count)]
        totals = [0] * count
        for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
            emptiest = totals.index(min(totals))
            lanes[emptiest].append(position)
            totals[emptiest] += sizes[position]
        if max(totals) * count <= _MAX_IMBALANCE * sum(totals):
            return lanes
        count //= 2
    return [list(range(len(sizes)))]
