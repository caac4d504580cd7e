import itertools
import math
import random
from collections import Counter

import pytest
import torch
from nltk.lm import WittenBellInterpolated
from nltk.util import everygrams, ngrams
from torch.nn.functional import one_hot
from torch.testing import assert_close

from lidbench import UserError
from lidbench.bench.heads.classical import phonotactics
from lidbench.bench.heads.classical.ngrams import Tokeniser, sum_by_key
from lidbench.bench.heads.classical.prlm import Prlm
from lidbench.upstreams.contract import Stream

WIDTH = 5
EDGE = WIDTH


def sentences(count, tokens, seed=0):
    rng = random.Random(seed)
    draws = (rng.choices(tokens, k=rng.randint(1, 12)) for _ in range(count))
    return [[token for token, _ in itertools.groupby(draw)] for draw in draws]


def units(sentence, width=WIDTH):
    return one_hot(torch.tensor(sentence), width).float()


def soft(sentence):
    """PLLR with the blank in column 0."""
    return (0.6 * units(sentence) + 0.4 / WIDTH).logit()


def fitted(clips, streams, **options):
    """The clips' classes alternate."""
    head = Prlm(clips[0].shape[1], 2, streams=streams, **options)
    head.fit(*[lambda: [(clips, torch.arange(len(clips)) % 2)]] * 2)
    return head


def key(ngram):
    return sum((token + 1) * (WIDTH + 2) ** place for place, token in enumerate(ngram[::-1]))


def padded_ngrams(sentence, order):
    return list(ngrams([EDGE] * (order - 1) + sentence + [EDGE], order))


def counted(tokeniser, frames):
    counts = tokeniser.count([frames])
    return dict(zip(counts.keys.tolist(), counts.counts.tolist(), strict=True))


def nltk_model(text, order):
    model = WittenBellInterpolated(order)
    suffixes = [
        [tuple(map(str, ngram[start:])) for ngram in padded_ngrams(sentence, order)]
        for sentence in text
        for start in range(order)
    ]
    symbols = [str(token) for token in range(WIDTH + 1)]
    model.fit([*suffixes, list(everygrams(symbols, max_len=1))], symbols)  # the last adds one
    return model


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_probabilities_are_nltks_witten_bell_above_an_add_one_unigram(order):
    text = sentences(30, range(WIDTH - 1))  # the last unit is never seen
    model = fitted(list(map(units, text)), [Stream(WIDTH)], order=order).models[0]
    every = list(itertools.product(range(WIDTH + 1), repeat=order))
    found = model.probabilities(torch.tensor(list(map(key, every))))
    unseen = [4, 1, 4, 3]
    scores = model(model.tokeniser.count([units([0]), units(unseen)]))
    for label in (0, 1):
        reference = nltk_model(text[label::2], order)
        expected = {n: reference.score(str(n[-1]), list(map(str, n[:-1]))) for n in every}
        assert found[:, label].tolist() == pytest.approx(list(expected.values()), rel=1e-6)
        total = sum(math.log(expected[ngram]) for ngram in padded_ngrams(unseen, order))
        assert scores[1, label] == pytest.approx(total / 5)


@pytest.mark.parametrize("counts", ["best", "expected"])
@pytest.mark.parametrize("order", [1, 2, 4])
def test_probabilities_are_positive_and_sum_to_one_after_every_history(order, counts):
    clips = list(map(soft, sentences(6, range(WIDTH))))
    model = fitted(clips, [Stream(WIDTH, blank=0)], order=order, counts=counts).models[0]
    every = itertools.product(range(1, WIDTH + 1), repeat=order)
    found = model.probabilities(torch.tensor(list(map(key, every)))).view(-1, WIDTH, 2)
    assert found.min() > 0
    assert_close(found.sum(dim=1), torch.ones_like(found[:, 0]), atol=1e-6, rtol=0)


def test_repeats_merge_unless_a_blank_parts_them():
    found = counted(Tokeniser(Stream(WIDTH, blank=0), 2), soft([0, 1, 1, 0, 1, 2, 2, 0]))
    assert found == Counter(map(key, padded_ngrams([1, 1, 2], 2)))
    assert counted(Tokeniser(Stream(WIDTH, blank=0), 2), soft([0, 0])) == {key((EDGE, EDGE)): 1}


def test_expected_counts_are_near_the_sum_over_all_paths_at_any_frame_rate():
    generator = torch.Generator().manual_seed(0)
    posteriors = (2 * torch.randn(5, WIDTH, generator=generator)).softmax(dim=1)
    exact = Counter()
    for path in itertools.product(range(WIDTH), repeat=5):
        chance = float(posteriors[range(5), path].prod())
        for ngram in padded_ngrams([token for token, _ in itertools.groupby(path) if token], 2):
            exact[key(ngram)] += chance
    tokeniser = Tokeniser(Stream(WIDTH, blank=0), 2, is_expected=True)
    found = counted(tokeniser, posteriors.logit())
    assert found.keys() <= exact.keys()
    assert max(abs(found.get(ngram, 0) - count) for ngram, count in exact.items()) < 0.08
    assert counted(tokeniser, posteriors.logit().repeat_interleave(2, dim=0)) == found


def test_parallel_tokenisers_add_their_scores():
    text, streams = sentences(10, range(WIDTH)), [Stream(WIDTH, blank=0), Stream(9)]
    parts = [list(map(soft, text)), [units([8 - token for token in s], 9) for s in text]]
    clips = [torch.cat(pair, dim=1) for pair in zip(*parts, strict=True)]

    def unscaled(clips, streams):
        head = fitted(clips, streams)
        return head(clips) / head.scale.factor

    alone = [unscaled(own, [stream]) for own, stream in zip(parts, streams, strict=True)]
    assert_close(unscaled(clips, streams), alone[0] + alone[1])


def test_the_svm_sees_tfllr_weighted_frequencies_of_the_commonest_ngrams(monkeypatch):
    monkeypatch.setattr(phonotactics, "SVM_NGRAMS", 12)
    text = sentences(20, range(WIDTH))
    model = fitted(list(map(units, text)), [Stream(WIDTH)], order=2, classifier="svm").models[0]
    by_clip = [Counter(key(n) for order in (1, 2) for n in padded_ngrams(s, order)) for s in text]
    pooled, kept = sum(by_clip, Counter()), model.keys.tolist()
    assert sorted(pooled[k] for k in kept) == sorted(pooled.values())[-12:]
    expected = [
        [own[k] / (len(sentence) + 1) / math.sqrt(pooled[k] / pooled.total()) for k in kept]
        for own, sentence in zip(by_clip, text, strict=True)
    ]
    found = model.vectors(model.tokeniser.count(list(map(units, text))))
    assert_close(found, torch.tensor(expected))


def test_a_thousand_units_take_space_only_for_what_was_seen():
    clips = [units(sentence, 1000) for sentence in sentences(20, range(1000))]
    head = fitted(clips, [Stream(1000)], order=5)
    assert sum(tensor.numel() for tensor in head.state_dict().values()) < 3000
    assert head(clips).argmax(dim=1).tolist() == [0, 1] * 10
    with pytest.raises(UserError, match=r"order=7 is too high for 1,000 tokens. Give at most 6"):
        Prlm(1000, 2, order=7)


def test_sums_by_key_over_many_parts_are_their_histogram():
    keys = torch.randint(1000, (600_000,), generator=torch.Generator().manual_seed(0))
    _, sums = sum_by_key((part, torch.ones_like(part)) for part in keys.split(50_000))
    assert_close(sums, keys.bincount())


def test_frames_that_are_not_posteriors_have_no_expected_counts():
    with pytest.raises(UserError, match="layer_norm=false"):
        fitted([torch.zeros(4, WIDTH)] * 2, [Stream(WIDTH, blank=0)], counts="expected")
