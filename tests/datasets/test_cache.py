import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.volume import VolumeFormat, read_case
from tests.helpers import BRATS, SHAPE, snapshot, write_case


def fill_cache(directory, cases):
    return Cache(directory).fill(cases, VolumeFormat.for_cases(cases))


def assert_matches_files(entry):
    expected, cached = read_case(entry.metadata.case, entry.metadata.format), entry.read_volume()
    np.testing.assert_array_equal(cached.image, expected.image)
    np.testing.assert_array_equal(cached.labels, expected.labels)
    for name in ("origin", "intensities", "fingerprint", "signature"):
        assert getattr(cached.metadata, name) == getattr(expected.metadata, name)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:20] + b"(((" + content[23:],
        lambda content: content[:50000] + bytes(5000) + content[55000:],
        lambda content: content.replace(b'"origin": [', b'"origin":[1'),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, dataset, damage):
    cases = discover_cases([dataset]).cases[:1]
    (entry,) = fill_cache(tmp_path, cases)
    content = entry.path.read_bytes()
    assert damage(content) != content
    entry.path.write_bytes(damage(content))
    assert_matches_files(fill_cache(tmp_path, cases)[0])


def test_a_changed_scan_is_read_again_even_with_its_old_size_and_time(tmp_path):
    before = {path: path.stat() for path in write_case(tmp_path / "data", "BraTS2021_00001", 0, ending=".nii")}
    cases = discover_cases([tmp_path / "data"]).cases
    fill_cache(tmp_path / "cache", cases)
    for path in write_case(tmp_path / "data", "BraTS2021_00001", 1, ending=".nii"):
        os.utime(path, ns=(before[path].st_atime_ns, before[path].st_mtime_ns))
    assert_matches_files(fill_cache(tmp_path / "cache", cases)[0])


@pytest.mark.slow
def test_many_jobs_fill_one_cache_and_a_warm_one_is_not_rewritten(tmp_path, dataset):
    jobs = [subprocess.Popen([*BRATS, "prepare", dataset, "--cache_dir", tmp_path]) for _ in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    before = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    for entry in fill_cache(tmp_path, discover_cases([dataset]).cases):
        assert_matches_files(entry)
    assert {path: path.stat().st_ino for path in tmp_path.iterdir()} == before
    assert len(before) == 10


def test_staged_entries_are_copies(tmp_path, dataset):
    entries = fill_cache(tmp_path / "shared", discover_cases([dataset]).cases[:2])
    staged = Cache(tmp_path / "node").stage(entries)
    shutil.rmtree(tmp_path / "shared")
    for entry in staged:
        assert_matches_files(entry)


def test_free_space_is_checked_first(tmp_path, dataset, brats, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    brats("prepare", dataset, "--cache_dir", tmp_path / "cache").assert_error(tmp_path / "cache", "free", "--cache_dir")
    assert not (tmp_path / "cache").exists()


def test_clearing_deletes_only_entries(tmp_path, dataset, brats):
    brats("prepare", dataset, "--cache_dir", tmp_path / "cache").assert_success()
    (tmp_path / "cache" / "thesis.npy").write_text("mine")
    assert "10 cases" in brats("cache", "--cache_dir", tmp_path / "cache").assert_success().out
    brats("cache", "--clear", "--cache_dir", tmp_path / "cache").assert_success()
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["thesis.npy"]


def test_the_cache_never_goes_into_the_dataset(dataset, brats):
    before = snapshot(dataset)
    brats("prepare", dataset, "--cache_dir", dataset / "cache").assert_error("inside the dataset")
    assert snapshot(dataset) == before


def test_lesions_on_one_line_of_voxels_are_cached_and_sampled(tmp_path):
    labels = np.zeros(SHAPE, np.uint8)
    labels[15, 17, [12, 14]] = 3
    write_case(tmp_path / "data", "BraTS2021_00001", arrays=(create_phantom(0, SHAPE)[0], labels))
    (entry,) = fill_cache(tmp_path / "cache", discover_cases([tmp_path / "data"]).cases)
    points = np.unique(entry.read_foreground_points(), axis=0) + entry.metadata.origin
    assert points.tolist() == [[12, 17, 15], [14, 17, 15]]
