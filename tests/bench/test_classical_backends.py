import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.svm import LinearSVC
from torch.testing import assert_close

from lidbench.bench.heads.backends import (
    BACKENDS,
    PENALTIES,
    gaussian_classifier,
    shrunk_covariance,
)
from lidbench.bench.heads.scale import Scale


def blobs(sizes, width=8, spread=1.0, seed=0):
    """Correlated clouds, whose centres are the same for every seed."""
    fixed, own = torch.Generator().manual_seed(99), torch.Generator().manual_seed(seed)
    centres, mixing = (torch.randn(rows, width, generator=fixed) for rows in (len(sizes), width))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = spread * torch.randn(len(labels), width, generator=own)
    return (centres[labels] + noise) @ (mixing + width**0.5 * 2 * torch.eye(width)) + 5, labels


def test_the_covariance_is_shrunk_by_the_oas_formula():
    centred = blobs([30])[0].double()
    centred -= centred.mean(0)
    sample = centred.T @ centred / 30
    trace, trace_of_square = sample.trace(), (sample @ sample).trace()
    shrinkage = (trace_of_square + trace**2) / (31 * (trace_of_square - trace**2 / 8))
    assert 0 < shrinkage < 1
    expected = (1 - shrinkage) * sample + shrinkage * trace / 8 * torch.eye(8)
    assert_close(shrunk_covariance(centred), expected)


def test_the_gaussian_classifier_gives_scipys_likelihood_ratios():
    vectors, labels = blobs([30, 10, 20])
    means = torch.stack([vectors[labels == label].double().mean(0) for label in range(3)])
    covariance = shrunk_covariance(vectors - means[labels])
    expected = np.stack([multivariate_normal(m, covariance).logpdf(vectors) for m in means], 1)
    weight, bias = gaussian_classifier(vectors, labels, 3)
    scores = (vectors.double() @ weight.T + bias).numpy()
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=1e-5)


@pytest.mark.parametrize("sizes", [[60, 20, 40], [60, 20]])
def test_logistic_regression_zeroes_the_gradient_of_its_objective(sizes):
    vectors, labels = blobs(sizes, spread=2)
    vectors = torch.nn.functional.normalize(vectors - 5)
    found = list(BACKENDS["lr"](8, len(sizes)).candidates(vectors, labels))
    for penalty, parameters in zip(PENALTIES, found, strict=True):
        weight, bias = (tensor.requires_grad_() for tensor in parameters)
        logits = vectors.double() @ weight.T + bias
        loss = torch.nn.functional.cross_entropy(logits, labels, 1 / torch.tensor(sizes).double())
        (loss + penalty / 2 * weight.square().sum()).backward()
        assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 2e-6


def test_the_svm_reaches_scikit_learns_optimum():
    vectors, labels = blobs([60, 20, 40], spread=2)
    vectors = torch.nn.functional.normalize(vectors - 5)
    shares = 1 / (3 * labels.bincount()[labels].numpy())
    found = BACKENDS["svm"](8, 3).candidates(vectors, labels)
    for penalty, (weight, bias) in zip(PENALTIES, found, strict=True):
        reference = LinearSVC(C=1 / penalty, tol=1e-10, dual=False, intercept_scaling=100)
        reference.fit(vectors.double().numpy(), labels.numpy(), sample_weight=shares)
        expected = reference.decision_function(vectors.double().numpy())
        np.testing.assert_allclose(vectors @ weight.T + bias, expected, atol=0.02)


def test_vectors_are_centred_whitened_and_of_unit_length():
    backend, (vectors, labels) = BACKENDS["gaussian"](8, 2), blobs([20_000, 20_000])
    backend.fit((vectors, labels), blobs([5, 5], seed=1))
    white = (vectors - backend.mean) @ backend.whitening
    assert_close(white.T @ white / len(white), torch.eye(8), atol=0.1, rtol=0)
    assert_close(backend.normalised(vectors), torch.nn.functional.normalize(white))


@pytest.mark.parametrize("name", BACKENDS)
def test_fewer_vectors_than_dimensions_are_classified(name):
    backend = BACKENDS[name](100, 3)
    backend.fit(blobs([4, 4, 4], 100), blobs([3, 3, 3], 100, seed=1))
    vectors, labels = blobs([20, 20, 20], 100, seed=2)
    assert (backend(vectors).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("width", [1, 5])
def test_identical_vectors_and_an_absent_class_give_finite_scores(name, width):
    backend, data = BACKENDS[name](width, 3), (torch.ones(2, width), torch.tensor([0, 1]))
    backend.fit(data, data)
    assert backend(torch.stack([torch.ones(width), torch.zeros(width)])).isfinite().all()


@pytest.mark.parametrize("exaggeration", [0.01, 300.0])
def test_the_scale_restores_true_log_likelihoods(exaggeration):
    generator = torch.Generator().manual_seed(0)
    scores = 2 * torch.randn(5000, 4, generator=generator)
    labels = scores.softmax(1).multinomial(1, generator=generator)[:, 0]
    scale = Scale()
    scale.fit(exaggeration * scores, labels)
    assert scale.factor * exaggeration == pytest.approx(1, abs=0.05)


def test_a_separable_dev_keeps_the_label_smoothing():
    scale, labels = Scale(), torch.arange(18) % 3
    scale.fit(torch.eye(3)[labels], labels)
    assert scale(torch.eye(3)).softmax(1).diagonal().tolist() == pytest.approx([19 / 20] * 3)
