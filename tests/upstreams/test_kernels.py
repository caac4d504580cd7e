"""The fast path's own kernels against torch's, and on hardware that lacks them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import demo_waves, fetch_or_skip
from tiny_models import PRE_NORM, save_tiny
from torch.nn import functional
from torch.testing import assert_close

from lidbench import UserError
from lidbench.upstreams import load
from lidbench.upstreams.contract import relative_errors
from lidbench.upstreams.fast import attention, buckets, lanes, onednn, unfused
from lidbench.upstreams.fast.dropout import dropout
from lidbench.upstreams.fast.int8 import Int8Linear
from lidbench.upstreams.fast.matmuls import Matmuls
from lidbench.upstreams.fast.onednn import has_int8
from lidbench.upstreams.seeding import seeded

CPU = torch.device("cpu")
FAMILIES = {"wav2vec2": {}, "wavlm": PRE_NORM | {"conv_bias": True}, "whisper": {}}
needs_int8 = pytest.mark.skipif(not has_int8(CPU), reason="needs VNNI")


@pytest.fixture(scope="module", params=FAMILIES)
def name(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("m"), request.param, **FAMILIES[request.param])


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["unfused", "fused", "joined"])
def joins(request, monkeypatch):
    monkeypatch.setattr(unfused, "is_faster", lambda *_: request.param == "unfused")
    return request.param == "joined"


@pytest.mark.parametrize("seed", range(8))
def test_attention_in_slices_and_buckets_equals_the_formula(joins, seed, monkeypatch):
    with seeded(seed):
        num_clips, num_heads, logits = torch.randint(1, 9, (3,)).tolist()
        lengths = (
            torch.randint(1, 40, (num_clips if seed % 4 else 1,)).repeat_interleave(2).tolist()
        )
        distances = attention.distances(lengths, CPU)
        heads = torch.randn(sum(lengths), 3, num_heads, 8, dtype=torch.double)
        gates = torch.randn(num_heads, sum(lengths), dtype=torch.double)
        table = torch.randn(num_heads, len(distances), dtype=torch.double)
    monkeypatch.setattr(unfused, "_LOGITS", logits**2 * 20)
    monkeypatch.setattr(attention, "_CPU_QUERY_FRAMES", 7)
    monkeypatch.setattr(attention, "_MOST_BIASED_LOGITS", logits**2 * 100)
    monkeypatch.setattr(buckets, "_LEAST_SAVED_PAIRS", 1)
    expected = []
    for clip, own_gates in zip(heads.split(lengths), gates.split(lengths, dim=1), strict=True):
        ahead = torch.arange(len(clip)) - torch.arange(len(clip))[:, None]
        mask = own_gates[..., None] * table[:, distances[0] - ahead]
        expected.append(functional.scaled_dot_product_attention(*clip.permute(1, 2, 0, 3), mask))
    attend = attention.Attention(lengths, CPU, torch.double, joins, 0.0, table)
    assert_close(attend(heads, gates), torch.cat(expected, dim=1).transpose(0, 1).flatten(1))


def test_one_long_clip_does_not_pad_the_others_and_buckets_stay_few():
    def shapes(lengths):
        return [bucket[:2] for bucket in buckets.PaddedBuckets(lengths, CPU, torch.float32).buckets]

    assert shapes([100, 3000, 99, 104]) == [(3, 104), (1, 3000)]
    assert shapes(range(415, 435)) == [(20, 440)]
    assert len(shapes(range(50, 3000, 10))) == 3


def test_a_large_shift_of_all_keys_costs_bf16_attention_nothing():
    with seeded(0):
        heads = torch.randn(3, 1, 2, 50, 64)
    heads[1] += 30
    heads = heads.bfloat16()
    expected = functional.scaled_dot_product_attention(*heads.float()).transpose(1, 2)
    found = unfused.attend(heads.permute(1, 3, 0, 2, 4), None, None, 0.0)
    assert relative_errors(found, expected) < 0.01


@pytest.mark.parametrize("is_wave_fine", [True, False])
def test_the_first_layer_keeps_more_bits_than_bf16_holds(is_wave_fine):
    with seeded(0):
        fine = 1 + 1e-3 * torch.randn(1, 200, 2)
    coarse = torch.tensor([[[1024.0], [-1024.0]]])
    windows, weights = (fine, coarse) if is_wave_fine else (coarse.mT, fine.mT)
    computed = Matmuls(torch.bfloat16).first_conv(windows[0], weights[0])[None]
    assert computed.dtype == torch.bfloat16
    assert relative_errors(computed, functional.gelu(windows @ weights)) < 0.01


def test_attention_drops_weights_when_asked(joins):
    heads = torch.zeros(199, 3, 2, 4)
    heads[:, 2] = 1
    with seeded(0):
        attended = attention.Attention([100, 99], CPU, torch.float32, joins, 0.5)(heads)
    assert float(attended.std()) == pytest.approx(0.1, abs=0.02)


def test_weights_that_await_an_update_are_not_kept():
    layer, matmuls, rows = torch.nn.Linear(4, 4), Matmuls(torch.float32), torch.ones(2, 4)
    matmuls.linear(rows, layer).sum().backward()
    with torch.no_grad():
        matmuls.linear(rows, layer)
        torch.optim.Adam(layer.parameters(), fused=True).step()
        assert_close(matmuls.linear(rows, layer), layer(rows))


@pytest.mark.parametrize("states", [[0, -1], [3], []])
def test_states_that_do_not_exist_are_refused(name, states):
    with pytest.raises(UserError, match="has states 0 to 2"):
        load(name)(demo_waves(1), states)


def test_dropout_follows_torchs_seed_and_keeps_the_mean():
    values = torch.ones(401, 499, requires_grad=True)
    with seeded(1):
        first, second = dropout(values, 0.1), dropout(values, 0.1)
    with seeded(1):
        assert torch.equal(dropout(values, 0.1), first)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.01, abs=1e-3)
    assert float(first.detach().mean()) == pytest.approx(1, abs=3e-3)
    assert_close(torch.autograd.grad(first.sum(), values)[0], first)


@pytest.mark.parametrize("precision", ["fp32", "auto", pytest.param("int8", marks=needs_int8)])
@pytest.mark.slow(after=3)
def test_lanes_change_neither_states_nor_order_nor_threads(name, precision, two_threads):
    upstream, (wave,) = load(name, precision), demo_waves(1)
    waves = [wave[:8000], wave[:20_000].flip(0), wave[:4000], wave[:400], wave[:300]]
    waves += waves[:1] * 2
    assert len(lanes._balanced(list(map(len, waves)))) == 2
    for together, own in zip(upstream(waves), waves, strict=True):
        assert_close(together, upstream([own])[0], atol=1e-5, rtol=1e-5)
    assert torch.get_num_threads() == 2


def test_lanes_run_apart_without_gradients_and_leave_new_threads_all_cores(two_threads):
    def encode(positions):
        return [(torch.get_num_threads(), torch.is_grad_enabled(), len(positions))] * len(positions)

    assert lanes.in_lanes(encode, [5, 10, 5]) == [(1, False, 2), (1, False, 1), (1, False, 2)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 2


def test_long_clips_are_batched_so_that_each_lane_gets_one(name, two_threads):
    minute = 60 * 16_000
    assert load(name).batches([minute] * 3) == [slice(0, 2), slice(2, 3)]
    assert load("fbank").batches([minute] * 2) == [slice(0, 1), slice(1, 2)]


def test_lanes_are_not_used_where_one_would_idle(two_threads):
    assert lanes._balanced([20, 5]) == [[0, 1]]
    assert lanes._balanced([5, 10, 5]) == [[1], [0, 2]]


@pytest.mark.parametrize("capabilities", [{}, {"amx_bf16": True}], ids=["arm", "amx"])
def test_other_processors_give_the_same_states(name, capabilities, monkeypatch):
    waves = demo_waves(2)
    expected = load(name, "fp32")(waves)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(onednn, "IS_PRESENT", False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    upstream = load(name)
    assert upstream.precision == ("bf16" if capabilities else "fp32")
    for clip, reference in zip(upstream(waves), expected, strict=True):
        assert relative_errors(clip, reference).max() < (0.03 if capabilities else 1e-4)
    with pytest.raises(UserError, match="needs an x86 CPU with VNNI"):
        load(name, "int8")


@needs_int8
@pytest.mark.parametrize("width", [96, 40, 7])
def test_int8_survives_a_huge_channel_and_a_silent_frame(width):
    with seeded(0):
        rows, weight, bias = torch.randn(50, width), torch.randn(24, width), torch.randn(24)
    rows[:, 3] *= 30
    rows[0] = 0
    weight[:, 3] = 0
    computed = Int8Linear(weight, bias, torch.float32)(rows, gelu=False)
    assert torch.equal(computed[0], bias)
    # Only a width with a large power of two in it can be rotated.
    limit = 0.025 if width == 96 else 0.1
    assert relative_errors(computed[None], functional.linear(rows, weight, bias)[None]) < limit


@needs_int8
def test_int8_stays_near_fp32_on_real_weights():
    fetch_or_skip("whisper-tiny-trim")
    waves, upstream = demo_waves(3), load("whisper-tiny-trim", "int8")
    pairs = zip(upstream(waves), load("whisper-tiny-trim", "fp32")(waves), strict=True)
    assert 0.015 < torch.stack([relative_errors(*pair) for pair in pairs]).mean() < 0.04
    assert upstream.facts()["int8_error"] == upstream.precision_error


@pytest.mark.parametrize("shape", [(30, 768, 32), (3, 12, 8)])
def test_batched_products_keep_fp32_whatever_their_number(shape):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(40, *own, generator=generator) for own in (shape[:2], shape[1:]))
    before, found = torch.backends.mkldnn.matmul.fp32_precision, onednn.bmm(left, right)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    torch.testing.assert_close(found, (left.double() @ right.double()).float(), atol=2e-4, rtol=0)
    assert onednn.bmm(left[:2], right[:2]).equal(found[:2])
