import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import TOY_PITCH_HZ, tone, toy_rows, write_audio, write_rows
from scipy import signal

from lidbench import UserError
from lidbench._utils.files import home
from lidbench.tasks import DEMO_MANIFEST
from lidbench.tasks.augmentation import AugmentationSpec, Span, effects
from lidbench.tasks.augmentation.rooms import shoebox_rir
from lidbench.tasks.protocol.task_data import DataSpec, prepare

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KALDI_SNRS_DB = {"noise": {0, 5, 10, 15}, "music": {5, 8, 10, 15}, "babble": {13, 15, 17, 20}}
MUSAN_HZ = {"noise": 4000, "music": 5000, "speech": 6000}
OPTIONS = {"speed": True, "telephone": True}


def prepared(manifest, augment="5fold", **options):
    options = {k: str(v) if k in ("musan", "rooms") else v for k, v in options.items()}
    spec = DataSpec("lid", str(manifest), augmentation=AugmentationSpec(augment, **options))
    return prepare(spec, home())


def rows_of(data, name):
    return np.flatnonzero(data.windows.copy == data.windows.copies.names.index(name))


def pairs(data, name, count=None):
    """Each clean training window with one of its copies."""
    copies = data.windows.read(rows_of(data, name)[:count])
    return list(zip(data.windows.read(data.rows("train")[: len(copies)]), copies, strict=True))


def keys_of(data, name):
    return data.windows.keys()[rows_of(data, name)].rows()


def decibels(wave, other):
    return 10 * np.log10(np.mean(np.float64(wave) ** 2) / np.mean(np.float64(other) ** 2))


def share_near(wave, pitches_hz):
    frequencies, power = signal.periodogram(wave, 16_000, "hann")
    return power[abs(frequencies - pitches_hz) < 40].sum() / power.sum()


def sine(pitches_hz, seconds=1.0):
    return np.float32(
        0.3 * np.sin(2 * np.pi * pitches_hz * np.arange(int(seconds * 16_000)) / 16_000)
    )


def echo(delay):
    response = np.zeros(2000)
    response[[40, 40 + delay]] = 0.5, 0.25
    return response


@pytest.fixture
def musan(tmp_path):
    for name, pitches_hz in MUSAN_HZ.items():
        folder = tmp_path / "musan" / name / "set"
        write_audio(folder / "long.wav", tone(pitches_hz, 12))
        stereo = np.stack([tone(pitches_hz, 0.3, 44_100)] * 2, axis=1)
        write_audio(folder / "short.flac", stereo, 44_100)
        write_audio(folder / "zero.wav", np.zeros(16_000))
        write_audio(folder / "constant.wav", np.full(16_000, 0.25))
        write_audio(folder / "late.wav", np.append(np.zeros(160_000), tone(pitches_hz, 2)))
        (folder / "ANNOTATIONS").write_text("not audio")
    return tmp_path / "musan"


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.slow(after=1)
def test_speech_is_mixed_within_a_tenth_of_a_decibel_of_kaldis_snrs(musan, given):
    data = prepared(DEMO_MANIFEST, **({"musan": musan} if given else {}))
    for name, wanted in KALDI_SNRS_DB.items():
        snrs = np.array([decibels(clean, copy - clean) for clean, copy in pairs(data, name, 40)])
        assert set(snrs.round()) == wanted
        assert abs(snrs - snrs.round()).max() < 0.1


def test_any_snr_is_met_whatever_the_levels_and_offset():
    generator = np.random.default_rng(0)
    for _ in range(100):
        size, snr_db = generator.integers(2000, 50_000), generator.uniform(-10, 40)
        levels = 10 ** generator.uniform(-4, 1, (2, 1))
        wave, noise = np.float32(levels * generator.normal([[0], [3]], 1, (2, size)))
        mixed = wave + effects.scale_to_snr(noise, wave, snr_db)
        assert decibels(wave, mixed - wave) == pytest.approx(snr_db, abs=0.1)


def test_each_corruption_draws_on_its_own_folder_and_2fold_on_all(toy, musan, tmp_path):
    rooms = write_audio(tmp_path / "rooms" / "dry.wav", echo(0)).parent
    data = prepared(toy, musan=musan, rooms=rooms)
    for name, pitches_hz in zip(KALDI_SNRS_DB, MUSAN_HZ.values(), strict=True):
        shares = [share_near(copy - clean, pitches_hz) for clean, copy in pairs(data, name)]
        assert np.median(shares) > 0.9  # talkers who are pure tones can cancel each other
    origins = {
        name: facts["origin"] for name, facts in data.facts["augmentation"]["sources"].items()
    }
    assert origins == {"reverb": "rooms", "noise": "musan", "music": "musan", "babble": "musan"}
    assert "1 given room responses, noise from 5 MUSAN files" in data.facts["notes"][-1]

    for clean, copy in pairs(prepared(toy, "2fold", musan=musan, rooms=rooms), "superimposed"):
        assert min(share_near(copy - clean, pitches_hz) for pitches_hz in MUSAN_HZ.values()) > 0.002


def test_audio_in_a_misnamed_folder_is_not_replaced_by_made_up_sound(toy, musan):
    (musan / "speech").rename(musan / "babble")
    with pytest.raises(UserError, match=r"babble.* are not used\. Move them to speech/"):
        prepared(toy, musan=musan)


def test_what_musan_lacks_is_replaced_and_recorded(toy, musan):
    shutil.rmtree(musan / "speech")
    shutil.rmtree(musan / "music")
    (musan / "noise").rename(musan / "Noise")
    assert prepared(toy, musan=musan.parent, telephone=True).facts["notes"][-1] == (
        "With augment=5fold augmentation.telephone=true, train has these copies: reverb, noise, "
        "music, babble, telephone. Sources: simulated rooms, noise from 5 MUSAN files, "
        "generated music, babble from 24 training clips."
    )


def test_rirs_noises_gives_its_small_and_medium_rooms(toy, tmp_path):
    root = tmp_path / "RIRS_NOISES"
    real = root / "real_rirs_isotropic_noises"
    for size, delay in ("small", 100), ("medium", 100), ("large", 900):
        write_audio(root / "simulated_rirs" / f"{size}room" / "Room001" / "1.wav", echo(delay))
    write_audio(real / "RVB2014_type1_rir_smallroom1_near_angla.wav", np.stack([echo(300)] * 8, 1))
    write_audio(real / "RVB2014_type1_noise_smallroom1_1.wav", tone(500, 1))
    write_audio(root / "pointsource_noises" / "noise-free-sound-0000.wav", tone(600, 1))
    for folder, delay in (root, 100), (real, 300):
        for clean, copy in pairs(prepared(toy, rooms=folder), "reverb"):
            expected = clean + 0.5 * np.append(np.zeros(delay), clean[:-delay])
            np.testing.assert_allclose(copy, expected * clean.std() / expected.std(), atol=1e-4)


def test_unusable_folders_are_refused_by_name(toy, tmp_path):
    write_audio(tmp_path / "silent" / "noise" / "zero.wav", np.zeros(8000))
    write_audio(tmp_path / "songs" / "song.wav", tone(440, 31))
    write_audio(tmp_path / "broken" / "music" / "a.wav", tone(440, 1)).write_text("no audio")
    (tmp_path / "empty").mkdir()
    for key, folder, message in [
        ("musan", "silent", "only silence in the noise of augmentation.musan.*zero.wav"),
        ("rooms", "silent", "only silence in augmentation.rooms.*zero.wav"),
        ("musan", "absent", "augmentation.musan=.*absent is not a folder"),
        ("musan", "songs", "no audio under noise/, music/ or speech/"),
        ("musan", "broken", "augmentation.musan: .*a.wav: it cannot be decoded"),
        ("rooms", "empty", "has no room responses"),
        ("rooms", "songs", "too long for room responses:\n.*song.wav"),
    ]:
        with pytest.raises(UserError, match=message):
            prepared(toy, **{key: tmp_path / folder})


@pytest.mark.parametrize("augment", ["2fold", "5fold"])
def test_silent_constant_and_tiny_clips_give_finite_copies_of_the_planned_length(tmp_path, augment):
    rows = toy_rows(tmp_path, sizes=(("train", 1), ("dev", 1)))
    odd = [np.zeros(8000), np.full(8000, 0.5)]
    odd += [tone(500, 2)[-size:] for size in (1, 2, 3, 5, 16, 399, 400, 1601, 16_005, 24_003)]
    for number, wave in enumerate(odd):
        path = write_audio(tmp_path / f"odd{number}.wav", wave)
        rows.append({"path": path.name, "language": "eng", "split": "train"})
    windows = prepared(write_rows(tmp_path / "m.csv", rows), augment, **OPTIONS).windows
    waves = windows.read(np.arange(len(windows)))
    assert list(map(len, waves)) == windows.num_samples.tolist()
    assert all(wave.dtype == np.float32 and np.isfinite(wave).all() for wave in waves)
    silent = windows.clips["id"].str.contains("odd0").to_numpy()[windows.clip]
    assert {abs(waves[row]).max() for row in np.flatnonzero(silent)} == {0}


def test_only_train_grows_and_what_is_clean_keeps_its_place_key_and_facts(toy):
    clean = prepared(toy, "none")
    assert "augmentation" not in clean.facts
    fingerprints = {clean.facts["fingerprint"]}
    for augment, options, folds in ("2fold", {}, 2), ("5fold", {}, 5), ("none", OPTIONS, 4):
        data = prepared(toy, augment, **options)
        keys = data.windows.keys()
        assert keys.filter(data.windows.is_clean).equals(clean.windows.keys())
        assert keys.is_unique().all()
        assert np.bincount(data.windows.clip[data.rows("train")]).tolist() == [folds] * 24
        assert all(np.array_equal(data.rows(s), clean.rows(s)) for s in ("dev", "test"))
        assert data.facts["splits"] == clean.facts["splits"]
        fingerprints.add(data.facts["fingerprint"])
    assert len(fingerprints) == 4


def test_a_key_changes_exactly_when_the_samples_do(tmp_path, musan):
    rows = toy_rows(tmp_path / "a")
    manifest = write_rows(tmp_path / "a" / "m.csv", rows)
    rooms = write_audio(tmp_path / "rooms" / "a.wav", echo(100)).parent

    def samples_by_key(data):
        waves = data.windows.read(np.arange(len(data.windows)))
        return {key: w.tobytes() for key, w in zip(data.windows.keys().rows(), waves, strict=True)}

    base = samples_by_key(prepared(manifest, **OPTIONS))
    for data, changed in [
        (prepared(manifest, seed=1, **OPTIONS), ["reverb", "noise", "music", "babble"]),
        (prepared(manifest, musan=musan), ["noise", "music", "babble"]),
        (prepared(manifest, rooms=rooms), ["reverb"]),
        (prepared(write_rows(tmp_path / "a" / "fewer.csv", rows[1:])), ["babble"]),
        (prepared(write_rows(tmp_path / "a" / "reversed.csv", rows[::-1])), []),
        (prepared(manifest, "none", telephone=True), []),
    ]:
        found = samples_by_key(data)
        new_keys = found.keys() - base.keys()
        assert new_keys == {key for name in changed for key in keys_of(data, name)}
        assert all(found[key] == base[key] for key in found.keys() - new_keys)
        assert {found[key] for key in new_keys}.isdisjoint(base.values())


def test_sources_count_by_their_audio_not_their_names(toy, musan, tmp_path):
    before = prepared(toy, musan=musan)
    moved = shutil.copytree(musan, tmp_path / "moved")
    renamed = (moved / "noise" / "set" / "long.wav").rename(moved / "noise" / "zz.wav")
    after = prepared(toy, musan=moved)
    assert after.facts == before.facts
    np.testing.assert_equal(pairs(after, "noise"), pairs(before, "noise"))
    write_audio(renamed, tone(4100, 12))
    edited = prepared(toy, musan=moved)
    assert keys_of(edited, "noise") != keys_of(before, "noise")
    assert keys_of(edited, "music") == keys_of(before, "music")


def test_threads_order_and_global_seeds_change_nothing(toy):
    first, second = prepared(toy, "2fold"), prepared(toy, "2fold")
    rows = rows_of(first, "superimposed")
    np.random.seed(1)
    with ThreadPoolExecutor(4) as pool:
        backwards = [waves[0] for waves in pool.map(first.windows.read, rows[::-1, None])]
    assert np.random.random() == np.random.RandomState(1).random()
    np.testing.assert_equal(backwards[::-1], second.windows.read(rows))


def test_babble_is_other_training_clips_of_any_language(tmp_path):
    rows, pitches = [], range(500, 7700, 400)
    for number, pitches_hz in enumerate(pitches):
        write_audio(tmp_path / f"{pitches_hz}.wav", sine(pitches_hz))
        split = "train" if number < 12 else ("dev", "test")[number % 2]
        rows.append({"path": f"{pitches_hz}.wav", "language": "abc"[number % 3], "split": split})
    data = prepared(write_rows(tmp_path / "m.csv", rows))
    same_language = []
    for clean, copy in pairs(data, "babble"):
        own = np.argmax([share_near(clean, pitches_hz) for pitches_hz in pitches])
        heard = np.flatnonzero(
            [share_near(copy - clean, pitches_hz) > 1e-4 for pitches_hz in pitches]
        )
        assert own not in heard
        assert heard.max() < 12
        assert len(heard) <= 7
        same_language += list(heard % 3 == own % 3)
    assert np.mean(same_language) == pytest.approx(3 / 11, abs=0.15)


def test_babble_ignores_labels(tmp_path):
    rows = toy_rows(tmp_path)
    relabelled = [row | {"language": list(TOY_PITCH_HZ)[n % 3]} for n, row in enumerate(rows)]
    first, second = (
        pairs(prepared(write_rows(tmp_path / "m.csv", each)), "babble")
        for each in (rows, relabelled)
    )
    np.testing.assert_equal(first, second)


def test_noises_are_a_second_apart(toy, tmp_path):
    write_audio(tmp_path / "musan" / "noise" / "a.wav", tone(4000, 0.5))
    copies, clean = prepared(toy, musan=tmp_path / "musan").windows.copies, sine(200, 4)
    added = copies.make(copies.names.index("noise"), clean, Span("", 0, len(clean))) - clean
    assert (added.reshape(8, -1).std(axis=1) > 1e-3).tolist() == [1, 0, 0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("percent", [90, 110])
def test_speed_moves_tempo_and_pitch_together(percent):
    changed = effects.change_speed(sine(1000), percent)
    assert len(changed) == round(16_000 * 100 / percent)
    np.testing.assert_allclose(changed[500:14_000], sine(10 * percent)[500:14_000], atol=1e-3)


def test_the_telephone_keeps_its_band_with_the_noise_of_mu_law():
    gains = {hz: decibels(effects.telephone(sine(hz)), sine(hz)) for hz in (100, 1010, 2500, 5000)}
    assert max(gains[100], gains[5000]) < -30
    assert max(abs(gains[1010]), abs(gains[2500])) < 0.2
    # In theory 8-bit mu-law has a signal-to-noise ratio of 38 dB.
    distortion = 1 - share_near(np.float64(effects.telephone(sine(1010))[2000:-2000]), 1010)
    assert -10 * np.log10(distortion) == pytest.approx(38, abs=2)


@pytest.mark.parametrize(("size", "absorption"), [((4, 6, 3), 0.3), ((20, 12, 4), 0.6)])
def test_a_simulated_room_decays_as_in_pyroomacoustics(size, absorption):
    import pyroomacoustics as pra

    source, microphone = np.array([1.1, 2.3, 1.4]), np.array([2.9, 4.1, 1.9])
    room = pra.ShoeBox(size, fs=16_000, materials=pra.Material(absorption), max_order=40)
    room.add_source(source).add_microphone(microphone).compute_rir()
    reference = room.rir[0][0][pra.constants.get("frac_delay_length") // 2 :]
    response = shoebox_rir(np.array(size), source, microphone, absorption)
    assert np.flatnonzero(response)[0] == round(np.linalg.norm(source - microphone) / 343 * 16_000)

    def decay_db(response):
        band = signal.sosfilt(
            signal.butter(4, [200, 2000], "band", fs=16_000, output="sos"), response
        )
        remaining = np.cumsum(band[::-1] ** 2)[::-1]
        return 10 * np.log10(remaining[:4000:200] / remaining[0])

    np.testing.assert_allclose(decay_db(response), decay_db(reference), atol=1)
