"""Time one EM iteration of the UBM beside scikit-learn's, on the same frames from the same start.

    python benchmarks/ubm.py [GAUSSIANS [FRAMES [WIDTH]]]

Both get float32 frames and all cores.

On 2 cores of an AMD EPYC, an iteration takes 0.13 to 0.15 s. scikit-learn took 1.2 to 1.4 s in the
same runs, and as little as 0.36 s in others.
"""

import sys
import warnings
from statistics import median

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from lidbench.bench.heads.classical.ubm import Ubm
from lidbench.bench.speed.timing import seconds_of

ROUNDS, ITERATIONS = 3, 3


def time_ours(frames: torch.Tensor, gaussians: int) -> tuple[float, float]:
    """Seconds an iteration, and the mean log-likelihood after them."""
    ubm = Ubm(frames.shape[1], gaussians)
    ubm.means.copy_(frames[:gaussians])
    seconds = sum(seconds_of(ubm.em_step, frames) for _ in range(ITERATIONS))
    log_likelihood = ubm.log_likelihoods([frames], torch.zeros_like(ubm.means)[None])
    return seconds / ITERATIONS, float(log_likelihood)


def time_theirs(frames: torch.Tensor, gaussians: int) -> tuple[float, float]:
    """The difference of two fits leaves out scikit-learn's set-up and its closing E-step."""
    seconds, log_likelihood = [], 0.0
    for iterations in (1, 1 + ITERATIONS):
        mixture = GaussianMixture(
            gaussians,
            covariance_type="diag",
            max_iter=iterations,
            tol=0,
            weights_init=torch.full((gaussians,), 1 / gaussians).numpy(),
            means_init=frames[:gaussians].numpy(),
            precisions_init=torch.ones(gaussians, frames.shape[1]).numpy(),
        )
        seconds.append(seconds_of(mixture.fit, frames.numpy()))
        log_likelihood = mixture.lower_bound_
    return (seconds[1] - seconds[0]) / ITERATIONS, log_likelihood


def main(gaussians: int = 256, num_frames: int = 256_000, width: int = 56) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    torch.manual_seed(0)
    centres = 0.5 * torch.randn(gaussians, width)
    frames = centres[torch.randint(gaussians, (num_frames,))] + torch.randn(num_frames, width)
    rounds = [(time_ours(frames, gaussians), time_theirs(frames, gaussians)) for _ in range(ROUNDS)]
    print(f"{gaussians} Gaussians, {num_frames:,} frames of width {width}")
    medians = []
    for name, results in zip(("lidbench", "scikit-learn"), zip(*rounds, strict=True), strict=True):
        medians.append(median(seconds for seconds, _ in results))
        print(f"{name}: {medians[-1]:.3f} s an iteration, log-likelihood {results[0][1]:.4f}")
    print(f"{medians[1] / medians[0]:.1f} times as fast, on {torch.get_num_threads()} thread(s)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
