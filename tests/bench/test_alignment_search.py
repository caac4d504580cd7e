import tracemalloc

import numpy as np
import pytest

from lidbench.bench.alignment import viterbi
from lidbench.bench.alignment.activity import levels_db, regions
from lidbench.bench.alignment.anchors import align_words, order_gain
from lidbench.bench.alignment.emissions import FIRST_LETTER, Emissions
from lidbench.bench.alignment.graph import build_graph
from lidbench.bench.alignment.spelling import spell

LETTERS = "abcdefghijklmnopqrstuvwxyz"
COLUMNS = {letter: column for column, letter in enumerate(LETTERS, FIRST_LETTER)}


def random_words(count, seed):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list(LETTERS), random.integers(2, 6))) for _ in range(count)]


def sing(words):
    """Emissions with a spike for each letter and a rest after every sixth word; and the onsets."""
    spikes, onsets, frame = [], [], 40
    for number, word in enumerate(words, 1):
        onsets.append(frame)
        spikes += [(frame + 3 * i, COLUMNS[letter]) for i, letter in enumerate(word)]
        frame += 3 * len(word) + (60 if number % 6 == 0 else 4)
    scores = np.full((frame + 40, FIRST_LETTER + len(LETTERS)), -5, np.float32)
    scores[:, :FIRST_LETTER] = 0
    frames, columns = np.array(spikes).T
    scores[frames, :FIRST_LETTER], scores[frames, columns] = -2, 2
    return Emissions(scores, scores > 0, COLUMNS, 50.0), onsets


def lines_for(words):
    return [number // 6 for number in range(len(words))]


@pytest.mark.parametrize("skips", [None, viterbi.SkipCosts(1.0, 0.05)])
@pytest.mark.parametrize("seed", range(5))
def test_blocks_find_the_best_path_of_a_full_table(monkeypatch, seed, skips):
    monkeypatch.setattr(viterbi, "_BLOCK_FRAMES", 7)
    words = random_words(8, seed)
    scores = np.random.default_rng(seed).normal(size=(90, 29)).astype(np.float32)
    graph = build_graph(words, lines_for(words), Emissions(scores, scores > 0, COLUMNS, 50.0))
    size, pauses = len(graph.columns), graph.pauses
    moves = np.full((size, size), -np.inf)
    for back in range(3):
        moves[np.arange(size - back), np.arange(back, size)] = -graph.costs[back, back:]
    leaps = np.where(np.eye(size), 0, -np.inf)
    for a, b in ((a, b) for a in pauses for b in pauses if a < b and skips):
        leaps[a, b] = -skips.once - skips.per_state * (b - a)

    best = np.r_[0, np.full(size - 1, -np.inf)]
    path, total, state = viterbi.best_path(scores, graph, skips), 0, 0
    for row, now in zip(scores[:, graph.columns], path, strict=True):
        best = (((best[:, None] + moves).max(axis=0) + row)[:, None] + leaps).max(axis=0)
        total, state = total + (moves[state] + row + leaps[:, now]).max(), now
    assert total == pytest.approx(best[-2:].max(), abs=1e-3)


@pytest.mark.parametrize("segmented", [True, False])
def test_words_start_at_their_first_letter(segmented):
    words = random_words(60, 0)
    emissions, onsets = sing(words)
    spans = align_words(words, lines_for(words), emissions, segmented)
    assert spans.starts.tolist() == onsets
    assert spans.anchored.all()
    assert [cut.word for cut in spans.cuts] == list(range(0, 61, 12 if segmented else 60))


def test_an_unsung_verse_moves_no_other_word():
    words = random_words(48, 0)
    emissions, onsets = sing(words)
    pasted = words[:24] + random_words(24, 1) + words[24:]
    spans = align_words(pasted, lines_for(pasted), emissions, True)
    assert np.flatnonzero(spans.skipped).tolist() == list(range(24, 48))
    assert spans.starts[~spans.skipped].tolist() == onsets
    assert (np.diff(np.column_stack([spans.starts, spans.ends]).ravel()) >= 0).all()
    single = align_words(pasted, lines_for(pasted), emissions, False)
    assert single.starts[~spans.skipped].tolist() != onsets


def test_only_its_own_lyrics_fit_a_song_in_order():
    own, other = random_words(60, 0), random_words(60, 1)
    emissions, lines = sing(own)[0], lines_for(own)

    def gain(words):
        return order_gain(words, lines, emissions, align_words(words, lines, emissions, True))

    assert gain(own) > 5 > 0.5 > abs(gain(other))
    assert gain(["la"] * 60) is None


def test_long_lyrics_are_searched_in_a_band_without_a_full_table(monkeypatch):
    monkeypatch.setattr(viterbi, "_BAND_STATES", 1500)
    monkeypatch.setattr(viterbi, "_BLOCK_FRAMES", 100)
    words = random_words(400, 0)
    emissions, onsets = sing(words)
    graph = build_graph(words, lines_for(words), emissions)
    tracemalloc.start()
    path = viterbi.best_path(emissions.scores, graph)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.searchsorted(graph.pauses[:-1] + 1).tolist() == onsets
    assert peak_bytes < len(path) * len(graph.columns) / 20


def test_words_are_spelled_in_the_recognisers_letters():
    words = ["Don’t!", "Straße", "où", "21", "1999", "2nd", "1,000", "R&B", "Привет", "œil", "½"]
    assert spell(words, set(LETTERS + "'"), None)[:-1] == [
        *("don't", "strasse", "ou", "twentyone", "nineteenninetynine", "second", "onethousand"),
        *("randb", "privet", "oeil"),
    ]
    assert spell(["où", "21"], set(LETTERS + "ù"), "fra") == ["où", "vingtetun"]
    assert spell(["21"], set(LETTERS), "yor") == ["*"]


def test_kanji_get_no_chinese_reading():
    words, letters = ["君", "の", "こ", "え"], set(LETTERS)
    for language in ("ja", "jpn", None):
        assert spell(words, letters, language) == ["*", "no", "ko", "e"]
    assert spell(["君"], letters, "ja") == ["*"]
    assert spell(["君"], letters | {"君"}, "ja") == ["君"]
    assert spell(["君"], letters, "zh") == spell(["君"], letters, None) == ["jun"]


def test_regions_join_short_spans_and_cut_long_ones():
    wave = np.random.default_rng(0).normal(0, 1e-4, 40 * 16_000)
    for start, end in [(1, 2), (2.6, 4), (8, 21), (21.1, 38)]:
        wave[round(start * 16_000) : round(end * 16_000)] *= 1000
    found = np.ravel(regions(levels_db(wave)))
    assert found == pytest.approx([1, 4, 8, 21.05, 21.05, 38], abs=0.06)
    assert regions(levels_db(np.zeros(16_000))) == []
