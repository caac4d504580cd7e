"""A linear probe of one hidden state: ridge regression onto one-hot languages."""

import numpy as np
from torch import Tensor

Examples = tuple[Tensor, Tensor]
"""The state's mean over each clip, as `(clips, width)`, and the clips' labels."""

# As multiples of the number of examples, on standardised features.
_PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


def probe_accuracy(num_classes: int, train: Examples, dev: Examples, test: Examples) -> float:
    """The test accuracy of the probe whose penalty gives the least squared error on dev."""
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    (train_x, train_y), (dev_x, dev_y), (test_x, test_y) = (
        (means.double().cpu().numpy(), labels.cpu().numpy()) for means, labels in (train, dev, test)
    )
    if num_classes == 1:
        return 1.0
    scaler, one_hot = StandardScaler().fit(train_x), np.eye(num_classes)
    train_x, dev_x, test_x = map(scaler.transform, (train_x, dev_x, test_x))
    probes = (Ridge(p * len(train_y)).fit(train_x, one_hot[train_y]) for p in _PENALTIES)
    best = min(probes, key=lambda probe: np.square(probe.predict(dev_x) - one_hot[dev_y]).sum())
    return float((best.predict(test_x).argmax(axis=1) == test_y).mean())
