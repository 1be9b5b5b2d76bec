import numpy as np
import pytest

from benchmarks.fingerprints import (
    CHANNEL_SUBSETS,
    create_near_copies,
    create_phantom_image,
    crop_image,
    encode_image,
    read_image,
    rotate_image,
    select_channels,
)
from brats_lightning.datasets.fingerprints import compute_fingerprint, compute_similarities, find_matches
from brats_lightning.datasets.format1_signatures import compute_signature, find_signature_matches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL_SUBSETS = [channels for subsets in CHANNEL_SUBSETS.values() for channels in subsets]
# Checkpoints hold such values. The signatures were computed by the code that wrote format 1.
STORED_SIGNATURES = {
    (40, 48, 36): (
        "fc545c4cf5c2a15d5d826f2c025f2a0b380db81b07459cb9161b4a5f8725356a9f4af4a367e9e24fa214d5"
        "2c1d8a615d6cde93a541497be96c1b96f1823f6ba0137ee86ab20ae5e3f2f378767c5743d5cef6810b4fd6"
        "84f1f8cbeebb5994a1bae7e7c40152bea386f59344bd576f17b1cd85293254679fee59a3a238f4ffc2a6"
    ),
    (5, 6, 7): (
        "1b7fd0b3a28badef7cbcfaf0fc34e38abd34fb8bcc4b555018cb6f5253c2c21853ecf759d1e01d29d264ce"
        "1cd7802ef9c8047b9a2c5a015cc52b1b5eea4034e68affde0494c2b5d5f13ed2b0dcbb63beed775a4013e8"
        "d5dc9ac765c8b6620cc6b5cc5837c170cbb98a7c771dc7ea0ee3fbf5dbc67561644af08eba80e8415625"
    ),
}
STORED_FINGERPRINTS = {
    (96, 100, 90): (
        "4638eb53d7edfd39aad52bf42b2e394ae52d37cf2c0a0daa57642b6b7855bfcf28db7803bf0677a7903bb7"
        "8fc976fd9cce779b7af7e9e1b12f36d695eee1743b983dbb49b6177afc2d90e6d3d52887854de4073abdcf"
        "82d82bd4874963858b7fa84ead45bece4dcb6743dc9e3034111886601cc436c7507459eab8b10fa08bff"
    ),
    (5, 6, 7): (
        "23b56064d58fcb2ac5e85197369fa70aa941a9d0968140e0a0fe2d48ecfbd5f9a97552bd9035e84a422e80"
        "adefb213bcea7fac977681851d914624240ed8366c524bbd9d2c647931a6cefad015ba41b0144dcbcde994"
        "5c29aa2b6fcaa10b28d35efcf56e84cc5c7ded1d3f634a8550e2c614432584789029b404719d17436683"
    ),
}


def count_different_bits(first, second):
    assert len(first) == len(second)
    return (int(first, 16) ^ int(second, 16)).bit_count()


def create_noise(seed, shape):
    return np.random.RandomState(seed).standard_normal((*shape, 4)).astype(np.float16)


def assert_same_scan(original, copy, name=""):
    for channels in ALL_SUBSETS:
        assert list(find_matches([original], [select_channels(copy, channels)])) == [(0, 0)], (name, channels)


def assert_distinct_scans(fingerprints, max_similarity):
    for channels in ALL_SUBSETS:
        selected = [select_channels(fingerprint, channels) for fingerprint in fingerprints]
        assert list(find_matches(selected, selected)) == [(index, index) for index in range(len(selected))]
        for index in range(1, min(len(selected), 50)):
            assert compute_similarities(selected[index], selected[:index]).max() < max_similarity


@pytest.mark.parametrize("shape", STORED_SIGNATURES)
def test_signature_definition_is_stable(shape):
    signature = compute_signature(create_noise(0, shape), (0, 3), (3, 9, 1), (50, 60, 44))
    assert count_different_bits(signature, STORED_SIGNATURES[shape]) <= 2


@pytest.mark.parametrize("shape", STORED_FINGERPRINTS)
def test_fingerprint_definition_is_stable(shape):
    fingerprint = compute_fingerprint({"ct": np.random.RandomState(0).randint(1000, size=shape)})
    assert count_different_bits(fingerprint["ct"], STORED_FINGERPRINTS[shape]) <= 4


@pytest.mark.parametrize("shape", [(4, 5, 6), (20, 22, 18)])
def test_signatures_match_after_padding_and_channel_reordering(shape):
    images = [create_noise(seed, shape) for seed in range(20)]
    signatures = [compute_signature(image, (0, 3), (1, 2, 3), (30, 30, 30)) for image in images]
    copy = compute_signature(images[7][..., ::-1], (3, 0), (9, 2, 5), (36, 40, 30))
    assert list(find_signature_matches(signatures * 30, [copy])) == [(index, 0) for index in range(7, 600, 20)]
    assert list(find_signature_matches([], signatures)) == list(find_signature_matches(signatures, [])) == []


@pytest.mark.parametrize("shape", [(10, 11, 9), (20, 22, 18), (30, 34, 26)])
def test_small_phantoms_match_only_their_rescaled_or_padded_copies(shape):
    images = [create_phantom_image(seed, shape) for seed in range(60)]
    fingerprints = [encode_image(image) for image in images]
    assert_distinct_scans(fingerprints, 0.2)
    for image, fingerprint in zip(images[:5], fingerprints, strict=False):
        assert_same_scan(fingerprint, encode_image(np.asfortranarray((image * 1e-3 - 7) * (image != 0))))
        assert_same_scan(fingerprint, encode_image(np.pad(image, [(0, 0), (1, 2), (0, 3), (2, 0)]).astype(">u2")))


def test_near_copies_of_a_phantom_match():
    image = create_phantom_image(0, (80, 96, 72))
    original = encode_image(image)
    for name, copy in create_near_copies(image):
        assert_same_scan(original, encode_image(crop_image(copy)), name)


@pytest.mark.slow
def test_no_false_match_among_1251_phantoms():
    assert_distinct_scans([encode_image(create_phantom_image(seed, (20, 22, 18))) for seed in range(1251)], 0.2)


def test_only_shared_modalities_are_compared():
    a, b, c, d = (compute_fingerprint({"x": create_phantom_image(seed, (20, 22, 18))[0]})["x"] for seed in range(4))
    first = [{}, {"ct": a, "pet": b}, {"adc": a}, {"ct": c, "pet": d}, {"ct": d}]
    second = [{"pet": b, "dwi": c}, {}, {"dwi": a}, {"ct": c, "pet": d, "adc": b}]
    assert list(find_matches(first, second)) == [(1, 0), (3, 3)]
    assert list(find_matches([{}], [{}])) == list(find_matches([], second)) == list(find_matches(first, [])) == []


@pytest.mark.parametrize(("modality_count", "expected"), [(1, []), (2, [(0, 0)]), (16, [(0, 0)])])
def test_one_shared_modality_requires_a_higher_similarity(modality_count, expected):
    code = np.packbits(np.arange(1024) % 10 < 3).tobytes().hex()  # A similarity of 0.4 to a code of zeros.
    names = [f"echo{index}" for index in range(modality_count)]
    assert list(find_matches([dict.fromkeys(names, code)], [dict.fromkeys(names, "00" * 128)])) == expected


@pytest.mark.parametrize("shape", [(0, 0, 0), (1, 1, 1), (3, 3, 3), (30, 30, 30)])
@pytest.mark.parametrize("value", [0, 7])
def test_constant_scans_have_no_fingerprint(shape, value):
    assert compute_fingerprint({"ct": np.full(shape, value)}) == {}


@pytest.mark.parametrize(("shape", "noise"), [((24, 24, 24), 0), ((24, 24, 24), 1), ((1, 60, 60), 1), ((2, 3, 4), 1)])
def test_featureless_scans_with_a_translated_lesion_do_not_match(shape, noise):
    fingerprints = []
    for seed in range(16):
        scan = np.random.default_rng(seed).normal(100, noise, shape)
        scan[8:14, 8:14, seed : seed + 6] += 200
        fingerprints.append(compute_fingerprint({"ct": scan}))
    assert list(find_matches(fingerprints, fingerprints)) == [(index, index) for index in range(16)]


@pytest.mark.slow
def test_no_false_match_among_real_cases(real):
    directories = [*sorted(real.glob("brats2018/HGG/*CBICA*"))[:5], real / "brats2021/BraTS2021_00002"]
    fingerprints = [encode_image(read_image(directory)) for directory in directories]
    assert len(fingerprints) == 6
    assert_distinct_scans(fingerprints, 0.25)
    renamed = encode_image(read_image(real / "brats2023/BraTS-GLI-00002-000"))
    assert [directories[index].name for index, _ in find_matches(fingerprints, [renamed])] == ["BraTS2021_00002"]


@pytest.mark.slow
def test_near_copies_of_a_real_case_match(real):
    image = read_image(real / "brats2020/BraTS20_Training_001")
    original, rotated = encode_image(image), rotate_image(image, 2, (1, 2))
    for index, copy in enumerate([image[:, 20:], image[:, :-20], image[..., ::-1], rotated, rotated[:, :-20]]):
        assert_same_scan(original, encode_image(crop_image(copy)), index)
