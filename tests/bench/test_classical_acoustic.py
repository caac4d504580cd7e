import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture
from torch.testing import assert_close

from lidbench.bench.heads.classical.batches import cached_on_disk, rebatch
from lidbench.bench.heads.classical.gmm import Gmm
from lidbench.bench.heads.classical.gsv import Gsv
from lidbench.bench.heads.classical.ubm import Ubm
from lidbench.bench.heads.classical.variability import TotalVariability
from lidbench.upstreams.seeding import seeded


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with torch.no_grad(), seeded(0):
        yield


def clusters(num_frames, centres):
    noise = torch.randn(num_frames, centres.shape[1]) * torch.linspace(0.5, 1, centres.shape[1])
    return centres[torch.randint(len(centres), (num_frames,))] + noise


def started_at(frames, gaussians):
    ubm = Ubm(frames.shape[1], gaussians)
    ubm.means.copy_(frames[:gaussians])
    return ubm


def em_log_likelihoods(ubm, frames, iterations):
    """The mean log-likelihood of the frames before each iteration."""
    found = []
    for _ in range(iterations):
        found.append(float(ubm.log_likelihoods([frames], torch.zeros_like(ubm.means)[None])))
        ubm.em_step(frames)
    return found


def reference_of(ubm, means=None):
    """The mixture in scikit-learn, in the frames' own units."""
    mixture = GaussianMixture(len(ubm.weights), covariance_type="diag")
    mixture.weights_ = ubm.weights.double().numpy()
    mixture.means_ = (ubm.means * ubm.spread + ubm.centre).double().numpy()
    mixture.means_ = mixture.means_ if means is None else means
    mixture.precisions_cholesky_ = (ubm.variances.rsqrt() / ubm.spread).double().numpy()
    return mixture


def map_means(mixture, frames, relevance):
    posteriors = mixture.predict_proba(frames.double().numpy())
    counts = posteriors.sum(0)[:, None]
    return (posteriors.T @ frames.numpy() + relevance * mixture.means_) / (counts + relevance)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_ubm_matches_scikit_learn_from_the_same_start():
    frames = clusters(20_000, 1.5 * torch.randn(16, 6))
    ubm = started_at(frames, 16)
    reference = GaussianMixture(
        16,
        covariance_type="diag",
        max_iter=10,
        tol=0,
        reg_covar=0,
        weights_init=np.full(16, 1 / 16),
        means_init=frames[:16].double().numpy(),
        precisions_init=np.ones((16, 6)),
    ).fit(frames.double().numpy())
    log_likelihoods = em_log_likelihoods(ubm, frames, 10)
    np.testing.assert_allclose(log_likelihoods, reference.lower_bounds_, atol=1e-5)
    np.testing.assert_allclose(ubm.weights, reference.weights_, atol=1e-5)
    np.testing.assert_allclose(ubm.means, reference.means_, atol=1e-4)
    np.testing.assert_allclose(ubm.variances, reference.covariances_, atol=1e-4)


@pytest.mark.parametrize("num_frames", [12, 100, 3000])
def test_em_never_lowers_the_ubms_likelihood(num_frames):
    frames = clusters(num_frames, torch.randn(5, 4))
    frames[::3] = frames[0].clone()  # digital silence, which meets the variance floor
    ubm = started_at(frames, 12)
    ubm.means[-1] = 50  # a Gaussian that no frame uses
    steps = np.diff(em_log_likelihoods(ubm, frames, 40))
    assert steps.min() > -1e-4
    assert steps.sum() > 0.5


def test_the_ubm_finds_planted_clusters_whatever_their_order_offset_and_units():
    centres = 8 * torch.randn(3, 5)
    ubm = Ubm(5, 3)
    ubm.fit(lambda: [([1000 + clusters(5000, c) / 10], None) for c in centres.split(1)])
    found = (ubm.means * ubm.spread + ubm.centre - 1000) * 10
    assert torch.cdist(centres, found).amin(dim=1).max() < 0.2


def test_gmm_scores_and_supervectors_follow_map_adaptation():
    centres = torch.randn(4, 3)
    clips = [7 + 3 * clusters(50 + 9 * n, centres + 0.3 * (n % 2)) for n in range(8)]
    labels = torch.arange(8) % 2
    gmm, gsv = Gmm(3, 2, gaussians=4, relevance=10.0), Gsv(3, 2, gaussians=4, relevance=10.0)
    for head in (gmm, gsv):
        head.fit(*[lambda: [(clips[:3], labels[:3]), (clips[3:], labels[3:])]] * 2)

    means = [map_means(reference_of(gmm.ubm), torch.cat(clips[y::2]), 10) for y in (0, 1)]
    expected = [[reference_of(gmm.ubm, m).score(clip.double()) for m in means] for clip in clips]
    found = gmm.log_likelihoods(clips) - gmm.ubm.spread.log().sum()
    np.testing.assert_allclose(found, expected, atol=1e-4)

    mixture = reference_of(gsv.ubm)
    scales = mixture.precisions_cholesky_ * np.sqrt(mixture.weights_)[:, None]
    expected = [((map_means(mixture, c, 10) - mixture.means_) * scales).ravel() for c in clips]
    np.testing.assert_allclose(gsv.supervectors(clips), expected, atol=1e-4)


def planted_statistics(loadings, factors, most_frames=30):
    counts = torch.randint(1, most_frames, (len(factors), len(loadings))).float()
    offsets = torch.einsum("gdr,nr->ngd", loadings, factors)
    return counts, counts[..., None] * offsets + counts[..., None].sqrt() * torch.randn_like(
        offsets
    )


def log_likelihood_gain(model, counts, sums):
    """The mean log-likelihood of the statistics, less that under the UBM."""
    loadings = model.loadings.double()
    precisions = torch.einsum("ng,grs->nrs", counts.double(), loadings.mT @ loadings)
    precisions += torch.eye(loadings.shape[2])
    projections = torch.einsum("ngd,gdr->nr", sums.double(), loadings)
    squares = (projections * torch.linalg.solve(precisions, projections[..., None])[..., 0]).sum(1)
    return float((squares - precisions.logdet()).mean() / 2)


def test_ivectors_and_their_objective_are_those_of_the_gaussian_model():
    model = TotalVariability(3, 2, 4)
    model(torch.ones(1, 3), torch.ones(1, 3, 2))  # what it derives must not outlive a load
    model.load_state_dict({"loadings": torch.randn(3, 2, 4)})
    counts, sums = planted_statistics(model.loadings, torch.randn(1, 4))
    loadings = model.loadings.flatten(0, 1).double()
    noise = (1 / counts[0].double()).repeat_interleave(2).diag()
    offsets, covariance = noise @ sums.flatten().double(), loadings @ loadings.T + noise
    expected = loadings.T @ covariance.inverse() @ offsets
    assert_close(model(counts, sums)[0], expected.float(), atol=1e-4, rtol=0)
    with_subspace, without = (
        multivariate_normal(cov=c).logpdf(offsets) for c in (covariance, noise)
    )
    assert log_likelihood_gain(model, counts, sums) == pytest.approx(
        with_subspace - without, rel=1e-5
    )


@pytest.mark.parametrize(("num_clips", "most_frames"), [(3, 2000), (40, 3), (300, 30)])
def test_em_never_lowers_the_total_variability_objective(num_clips, most_frames):
    counts, sums = planted_statistics(
        torch.randn(40, 5, 3) / 3, torch.randn(num_clips, 3), most_frames
    )
    counts[:, 0], sums[:, 0] = 0, 0
    model = TotalVariability(40, 5, 8)
    blocks = list(zip(counts.split(64), sums.split(64), strict=True))
    gains = []
    for _ in range(20):
        gains.append(log_likelihood_gain(model, counts, sums))
        model.em_step(blocks)
    assert np.diff(gains).min() > -1e-6 * gains[-1]
    assert gains[-1] > gains[1] > gains[0]


def test_ivectors_recover_a_planted_subspace_from_frames():
    centres, loadings, factors = (
        8 * torch.randn(8, 6),
        torch.randn(8, 6, 3) / 3,
        torch.randn(400, 3),
    )
    clips = [(centres + loadings @ w).repeat(20, 1) + torch.randn(160, 6) for w in factors]
    ubm, model = Ubm(6, 8), TotalVariability(8, 6, 3)
    ubm.means.copy_(centres)
    statistics = ubm.statistics(clips)
    for _ in range(5):
        model.em_step([statistics])
    found, planted = model.loadings.flatten(0, 1), loadings.flatten(0, 1)
    assert np.degrees(subspace_angles(found, planted)).max() < 5
    ivectors = model(*statistics)
    explained = ivectors @ torch.linalg.lstsq(ivectors, factors).solution
    assert (explained - factors).square().mean() < 0.03
    assert_close(ivectors.T.cov(), torch.eye(3), atol=0.05, rtol=0)


def test_blocks_cached_on_disk_replay_every_row_in_order():
    rows, labels = torch.randn(23, 2, 3), torch.arange(23)
    records = rebatch(zip(rows.split(3), labels.split(3), strict=True), 8)
    with cached_on_disk(records) as replay:
        for _ in range(2):
            assert_close(list(replay()), list(zip(rows.split(9), labels.split(9), strict=True)))
