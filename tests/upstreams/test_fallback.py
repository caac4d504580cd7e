"""With oneDNN's private operators broken, plain torch takes over and one line says so."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import demo_waves, log_probabilities
from tiny_models import save_tiny

from lidbench.bench import run
from lidbench.upstreams import load
from lidbench.upstreams.contract import relative_errors
from lidbench.upstreams.fast import int8, onednn
from lidbench.upstreams.fast.selftest import SelfTest
from lidbench.upstreams.precisions import runs_on

pytestmark = pytest.mark.skipif(not onednn.IS_PRESENT, reason="needs oneDNN on x86")

CPU = torch.device("cpu")
OPERATORS = {
    "_reorder_linear_weight": (torch.ops.mkldnn, "matmul"),
    "_linear_pointwise": (torch.ops.mkldnn, "matmul"),
    "_reorder_convolution_weight": (torch.ops.mkldnn, "convolution"),
    "_convolution_pointwise": (torch.ops.mkldnn, "convolution"),
    "to_mkldnn": (torch.Tensor, "softmax"),
    "qlinear_prepack": (torch.ops.onednn, "int8 matmul"),
    "qlinear_pointwise": (torch.ops.onednn, "int8 matmul"),
}
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03, "int8": 0.05}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Returns a function that forgets the self-test's outcome."""

    def forget():
        monkeypatch.setattr(onednn, "SELF_TEST", SelfTest(onednn._trials))
        int8._hadamard.cache_clear()

    forget()
    yield forget
    int8._hadamard.cache_clear()


@pytest.fixture
def damage(monkeypatch, new_process):
    def damage(fault, names=OPERATORS):
        def raises(*arguments):
            raise RuntimeError("another signature\nover several lines")

        def doubled(operator):
            return lambda first, *others: operator(first + first, *others)

        new_process()
        for name in names if fault != "missing" else ():
            home = OPERATORS[name][0]
            broken = raises if fault == "raises" else doubled(getattr(home, name))
            monkeypatch.setattr(home, name, broken)
        for namespace in ("mkldnn", "onednn") if fault == "missing" else ():
            monkeypatch.setattr(torch.ops, namespace, SimpleNamespace())

    return damage


@pytest.fixture(params=TOLERANCES)
def precision(request):
    if not runs_on(request.param, CPU):
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture(scope="module")
def wavlm(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("m"), "wavlm")


def notices(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "plain torch" in line]


def assert_same_states(clips, references, precision):
    for clip, reference in zip(clips, references, strict=True):
        assert relative_errors(clip, reference).max() < TOLERANCES[precision]


def test_sound_kernels_pass_silently_and_leave_the_generator_alone(capsys):
    before = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert all(onednn.SELF_TEST.passes(*key) for key in onednn._trials())
    assert torch.equal(torch.get_rng_state(), before)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("fault", ["raises", "wrong", "missing"])
def test_an_upstream_gives_the_plain_states(wavlm, precision, fault, damage, capsys):
    waves = demo_waves(2)
    expected = load(wavlm, "fp32")(waves)
    damage(fault)
    upstream = load(wavlm, precision)
    assert upstream.precision == precision
    assert_same_states(upstream(waves), expected, precision)
    assert len(notices(capsys)) == 1


@pytest.mark.parametrize("fault", ["raises", "wrong"])
@pytest.mark.parametrize("name", OPERATORS)
def test_only_the_broken_kernel_is_replaced(name, fault, damage, capsys):
    kernel = OPERATORS[name][1]
    if (kernel, torch.float32) not in onednn._trials():
        pytest.skip(f"this processor has no {kernel}")
    damage(fault, [name])
    for tried, dtype in onednn._trials():
        assert onednn.SELF_TEST.passes(tried, dtype) == (tried != kernel)
    (line,) = notices(capsys)
    assert f": {kernel} (" in line


@pytest.mark.skipif(not onednn.has_int8(CPU), reason="needs VNNI")
def test_int8_keeps_its_numbers_without_its_kernel(damage):
    weight, rows = torch.randn(24, 64), torch.randn(9, 64)

    def multiply():
        return int8.Int8Linear(weight, torch.zeros(24), torch.float32)(rows, gelu=False)

    expected = multiply()
    damage("raises", ["qlinear_pointwise"])
    torch.testing.assert_close(multiply(), expected)


def test_threads_wait_for_one_self_test(capsys):
    def trial(random):
        time.sleep(0.05)
        yield random(3), random(3)

    selftest = SelfTest(lambda: {("kernel", torch.float32): trial})
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: selftest.passes("kernel", torch.float32), range(4)))
    assert len(notices(capsys)) == 1


@pytest.mark.parametrize("fault", ["raises", "wrong"])
@pytest.mark.slow(after=2)
def test_a_run_finishes_with_the_right_scores(wavlm, toy, precision, fault, damage, capsys):
    def scores(folder):
        keys = {"upstream": wavlm, "precision": precision, "out": folder, "cache.dir": folder}
        # The x-vector head calls the kernels too, also in its backward pass.
        sizes = {"channels": 16, "pooled_channels": 16, "embedding_size": 8}
        head = {"head": "xvector", "head_options": sizes, "train.epochs": 2, "train.lr": 1e-5}
        return log_probabilities(run(keys | head, data=toy))

    expected = scores("sound")
    damage(fault)
    np.testing.assert_allclose(scores("damaged"), expected, atol=TOLERANCES[precision])
    assert len(notices(capsys)) == 1
