import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from brats_lightning import check
from tests.helpers import LPS, TINY, load, save, write_case


def set_voxel(path, value, dtype):
    voxels = load(path).astype(dtype)
    voxels[15, 15, 15] = value
    save(path, voxels)


def write_oversized_header(path):
    header = nib.load(path).header
    header.set_data_shape((30000, 30000, 30000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def move_labels_outside_brain(path):
    labels = np.zeros_like(load(path))
    labels[:2, :2] = 2
    save(path, labels)


# Which file of a case to corrupt, how, and what the message must say.
FAULTS = {
    "missing": (1, lambda path: path.unlink(), "no t1ce"),
    "empty": (0, lambda path: path.write_bytes(b""), "empty"),
    "truncated": (2, lambda path: path.write_bytes(path.read_bytes()[:4000]), "truncated"),
    "no checksum": (2, lambda path: path.write_bytes(path.read_bytes()[:-6]), "truncated"),
    "corrupt": (2, flip_byte, "damaged"),
    "text": (3, lambda path: path.write_text("<html>Please log in</html>"), "not a readable NIfTI"),
    "broken link": (3, lambda path: (path.unlink(), path.symlink_to("nowhere")), "link to nothing"),
    "nan": (3, lambda path: set_voxel(path, np.nan, np.float32), "NaN"),
    "blank": (0, lambda path: save(path, load(path) * 0), "blank"),
    "two volumes": (0, lambda path: save(path, np.stack([load(path)] * 2, -1)), "2 volumes"),
    "label 5": (4, lambda path: set_voxel(path, 5, np.uint8), "label 5"),
    "label 3": (4, lambda path: set_voxel(path, 3, np.uint8), "label 3"),
    "label 258": (4, lambda path: set_voxel(path, 258, np.int16), "label 258"),
    "half a label": (4, lambda path: set_voxel(path, 1.5, np.float32), "label 1.5"),
    "shifted": (4, lambda path: save(path, load(path), LPS + np.eye(4, k=3) * 5), "does not lie on"),
    "cropped": (2, lambda path: save(path, load(path)[1:]), "does not lie on"),
    "off the brain": (4, move_labels_outside_brain, "outside the brain"),
    "twice": (1, lambda path: shutil.copy(path, str(path).replace("t1ce", "t1c")), "both claim"),
    "oversized": (0, write_oversized_header, "limit"),
}


def write_faulty_case(root, number, fault):
    index, corrupt, _ = FAULTS[fault]
    path = write_case(root, f"BraTS2021_{number:05}", number)[index]
    corrupt(path)
    return path


def test_check_names_every_problem_at_once(tmp_path, brats):
    root = tmp_path / "data"
    paths = {fault: write_faulty_case(root, number, fault) for number, fault in enumerate(FAULTS)}
    write_case(root, "BraTS2021_00099", 99)
    result = brats("check", root, "--json")
    report = json.loads(result.out)
    assert result.code == 1
    assert [case["id"] for case in report["cases"]] == ["BraTS2021_00099"]
    for fault, path in paths.items():
        (problem,) = [problem for problem in report["problems"] if path.parent.name in problem["path"]]
        assert FAULTS[fault][2] in problem["message"], fault
        assert fault == "missing" or path.name in str(problem)


@pytest.mark.parametrize("fault", ["truncated", "missing", "label 5"])
@pytest.mark.slow
def test_fit_refuses_before_it_starts_and_accepts_an_exclusion(tmp_path, brats, dataset, fault):
    write_faulty_case(tmp_path / "more", 50, fault)
    args = ["fit", "--config", TINY, "--data.root", f"[{dataset},{tmp_path / 'more'}]", "--run_dir", tmp_path / "run"]
    brats(*args).assert_error("BraTS2021_00050", FAULTS[fault][2], "--data.exclude")
    assert not (tmp_path / "run").exists()
    brats(*args, "--data.exclude", "BraTS2021_00050").assert_success()
    assert "BraTS2021_00050" in (tmp_path / "run" / "config.yaml").read_text()
    brats("test", "--ckpt_path", tmp_path / "run" / "checkpoints" / "best.ckpt").assert_success()


def test_harmless_quirks_change_nothing(tmp_path):
    write_case(tmp_path / "clean", "BraTS2021_00001")
    t1, t1ce, t2, flair, seg = write_case(tmp_path / "quirky", "BraTS2021_00001")
    save(t1, load(t1)[..., None] * np.float32(4000))  # Above 3e6, with a fourth axis of one.
    nib.save(nib.Nifti2Image(load(t1ce), LPS + np.eye(4, k=3) * 1e-3), t1ce)
    big_endian = nib.Nifti1Image(load(t2), LPS, nib.Nifti1Header(endianness=">"), dtype=np.int16)
    big_endian.set_qform(LPS, 1)
    big_endian.set_sform(None, 0)
    nib.save(big_endian, t2)
    nib.save(nib.as_closest_canonical(nib.Nifti1Image(load(flair), LPS)), flair)
    nib.save(nib.Nifti1Image(load(seg).astype(np.float32), LPS, dtype=np.int16), seg)  # Scaled, so 4 isn't exact.
    clean, quirky = check(tmp_path / "clean"), check(tmp_path / "quirky")
    assert not quirky.problems
    assert quirky.cases[0].region_voxel_counts == clean.cases[0].region_voxel_counts
    assert quirky.cases[0].intensities[1:] == pytest.approx(np.array(clean.cases[0].intensities[1:]), rel=1e-5)
