import json
import os
import shutil
import subprocess
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch
from medpy.metric import binary

from brats_lightning import Segmenter
from brats_lightning.datasets.phantoms import create_phantom
from tests.helpers import (
    LPS,
    MSD,
    NEW,
    NEW_NAMES,
    OLD,
    PED,
    REPO,
    SHAPE,
    TINY,
    get_forked_brats,
    load,
    read_csv_rows,
    snapshot,
    write_case,
    write_decathlon,
    write_manifest,
)


@pytest.mark.parametrize("run", ["trained", "trained2d"])
@pytest.mark.slow
def test_dice_from_the_written_masks_is_what_test_reports(request, run, brats, dataset, tmp_path):
    run = request.getfixturevalue(run)
    result = brats("test", "--ckpt_path", run.best, "--output", tmp_path / "test.csv").assert_success()
    assert "Leaving out 8 cases" in result.err
    rows = read_csv_rows(tmp_path / "test.csv")
    assert rows == read_csv_rows(run.get_scores_path("test"))
    brats("predict", "--ckpt_path", run.best, "--data.root", dataset, "--output", tmp_path / "masks").assert_success()
    volumes = {row["case"]: row for row in read_csv_rows(tmp_path / "masks" / "volumes.csv")}
    for row in rows:
        values = {"WT": [1, 2, 4], "TC": [1, 4], "ET": [4]}[row["region"]]
        predicted = np.isin(load(tmp_path / "masks" / f"{row['case']}.nii.gz"), values)
        target = np.isin(load(dataset / row["case"] / f"{row['case']}_seg.nii.gz"), values)
        assert float(row["dice"]) == pytest.approx(binary.dc(predicted, target))
        assert float(row["specificity"]) == pytest.approx(binary.specificity(predicted, target))
        assert float(volumes[row["case"]][f"{row['region'].lower()}_ml"]) == pytest.approx(predicted.sum() / 1000)
    mean = np.mean([float(row["dice"]) for row in rows])
    assert mean > 0.6
    assert f"{mean:.4f}" in result.out
    brats(
        "evaluate", tmp_path / "masks", dataset, "--split", run.split, "--output", tmp_path / "evaluate.csv"
    ).assert_success()
    assert read_csv_rows(tmp_path / "evaluate.csv") == rows


def test_validate_gives_the_dice_that_chose_the_checkpoint(trained, brats, tmp_path):
    brats(
        "validate",
        "--ckpt_path",
        trained.best,
        "--cleanup",
        "false",
        "--trainer.precision",
        32,
        "--output",
        tmp_path / "val.csv",
    ).assert_success()
    best = max(row["val/dice"] for row in trained.read_history())
    assert np.mean([float(row["dice"]) for row in read_csv_rows(tmp_path / "val.csv")]) == pytest.approx(best, abs=1e-6)


def test_one_scan_in_every_scheme_gets_one_score_and_its_own_numbering(trained, brats, tmp_path):
    root, arrays = tmp_path / "data", create_phantom(77, SHAPE)
    write_case(root, "BraTS2021_00077", arrays=arrays)
    write_case(root, "BraTS-GLI-00077-000", 0, NEW, NEW_NAMES, arrays=arrays)
    write_case(root, "BraTS-PED-00077-000", 0, PED, NEW_NAMES, arrays=arrays)
    write_decathlon(root / "msd", {"BRATS_077": arrays})
    write_case(
        root,
        "BraTS20_Training_001",
        seed=int(next(r for r in read_csv_rows(trained.split) if r["subset"] == "train")["case"][-5:]),
    )
    assert (
        "Leaving out 1 case"
        in brats("test", "--ckpt_path", trained.best, "--data.root", root, "--output", "s.csv").assert_success().err
    )
    rows = read_csv_rows("s.csv")
    assert Counter(row["case"] for row in rows) == {"BraTS-PED-00077-000": 6} | dict.fromkeys(
        ["BraTS2021_00077", "BraTS-GLI-00077-000", "BRATS_077"], 3
    )
    shared_rows = [row for row in rows if row["region"] in ("WT", "TC", "ET")]
    assert len({tuple(row.values())[1:] for row in shared_rows if "PED" not in row["case"]}) == 3
    # The lesion-wise rules depend on the cohort.
    assert len({(row["region"], row["dice"], row["hd95"], row["predicted_ml"]) for row in shared_rows}) == 3
    assert (
        "can't produce these labels of 2024-ped: 3 cyst"
        in brats("predict", "--ckpt_path", trained.best, "--data.root", root, "--output", "out").assert_success().err
    )
    predicted = load("out/BRATS_077.nii.gz")
    assert set(np.unique(predicted)) == set(MSD)
    for case, numbering in {"BraTS2021_00077": OLD, "BraTS-GLI-00077-000": NEW, "BraTS-PED-00077-000": PED}.items():
        np.testing.assert_array_equal(load(f"out/{case}.nii.gz"), np.array(numbering)[predicted])


@pytest.mark.parametrize("axes", ["LAS", "RAS", "PIR"])
def test_masks_lie_on_their_input(trained, tmp_path, axes):
    write_case(tmp_path / "lps", "BraTS2021_00077", 77)
    transform = nib.orientations.ornt_transform(nib.io_orientation(LPS), nib.orientations.axcodes2ornt(axes))
    for path in write_case(tmp_path / "reoriented", "BraTS2021_00077", 77):
        scan = nib.Nifti1Image(load(path), LPS).as_reoriented(transform)
        scan.set_qform(scan.affine, 1)
        nib.save(scan, path)
    segmenter = Segmenter(trained.best)
    segmenter.segment(tmp_path / "reoriented").to_filename(tmp_path / "mask.nii.gz")
    mask, scan = nib.load(tmp_path / "mask.nii.gz"), nib.load(path)
    np.testing.assert_array_equal(mask.dataobj, segmenter.segment(tmp_path / "lps").as_reoriented(transform).dataobj)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(scan, form)(coded=True))


@pytest.mark.slow
def test_other_voxel_sizes_are_resampled_in_both_directions(trained, brats, train, tmp_path):
    cases = {}
    for seed in (77, 78, 79):
        image, labels = create_phantom(seed, (60, 34, 20))
        cases[f"=p{seed}"] = write_case(
            tmp_path / "scans", f"p{seed}", arrays=(image, labels), affine=LPS @ np.diag([0.5, 1, 1.3, 1])
        )
    data = ["--data.root", write_manifest(tmp_path / "cases.csv", cases), "--data.edition", "2021"]
    brats(
        "predict", "--ckpt_path", trained.best, *data, "--output", "out", "--probabilities", "--cleanup=false"
    ).assert_success()
    mask, maps = load("out/=p79.nii.gz"), load("out/probabilities/=p79.nii.gz")
    assert binary.dc(mask > 0, labels > 0) > 0.8
    np.testing.assert_array_equal(maps[..., 2] > 0.5, mask == 4)
    row = read_csv_rows("out/volumes.csv")[-1]
    assert (row["case"], float(row["wt_ml"])) == ("'=p79", pytest.approx((mask > 0).sum() * 0.65 / 1000))
    train(tmp_path / "run", *data, "--weights", trained.best, "--model.cleanup", "false").assert_success()
    scored = np.mean([float(row["dice"]) for row in read_csv_rows(tmp_path / "run" / "scores" / "val.csv")])
    assert scored == pytest.approx(
        max(float(row["val/dice"]) for row in read_csv_rows(tmp_path / "run" / "metrics.csv"))
    )


@pytest.mark.slow
def test_an_ensemble_is_the_mean_and_flips_are_symmetric(trained, trained2d, brats, tmp_path):
    # A block without background needs no cropping or padding, so mirroring the input mirrors the output.
    image, labels = (array[..., 24:56, 24:56, 24:56] for array in create_phantom(77, (80, 80, 80)))
    write_case(tmp_path / "data", "BraTS2021_00077", arrays=(image, labels))
    write_case(tmp_path / "data", "BraTS2021_00078", arrays=(image[:, ::-1], labels[::-1]))

    def predict_probabilities(name, *args, case=77):
        common = [
            "--data.root",
            tmp_path / "data",
            "--output",
            name,
            "--probabilities",
            "--overwrite",
            "--input_checks=false",
            "--trainer.precision",
            32,
        ]
        brats("predict", "--ckpt_path", *args, *common).assert_success()
        return load(f"{name}/probabilities/BraTS2021_000{case}.nii.gz")

    np.testing.assert_allclose(
        predict_probabilities("both", trained.best, trained2d.best),
        (predict_probabilities("a", trained.best) + predict_probabilities("b", trained2d.best)) / 2,
        atol=1e-6,
    )
    np.testing.assert_allclose(
        predict_probabilities("f", trained.best, "--flips"),
        predict_probabilities("f", trained.best, "--flips", case=78)[::-1],
        atol=1e-4,
    )
    assert not np.allclose(
        predict_probabilities("a", trained.best), predict_probabilities("a", trained.best, case=78)[::-1], atol=1e-2
    )


def test_nothing_is_overwritten_and_a_bad_case_costs_only_its_own_mask(trained, brats, dataset, tmp_path):
    before = snapshot(dataset), snapshot(trained.path)
    predict = ["predict", "--ckpt_path", trained.best, "--data.root"]
    brats(*predict, dataset, "--output", dataset / "masks").assert_error("inside the dataset")
    brats("test", "--ckpt_path", trained.best, "--output", trained.get_scores_path("test")).assert_error("run's own")
    brats("test", "--ckpt_path", trained.best, "--output", trained.split).assert_error("not a score file")
    assert (snapshot(dataset), snapshot(trained.path)) == before
    write_case(tmp_path / "data", "BraTS2021_00001")[2].write_bytes(b"")
    write_case(tmp_path / "data", "BraTS2021_00002")
    brats(*predict, tmp_path / "data", "--output", "out").assert_error("BraTS2021_00001_t2.nii.gz", "empty")
    assert [row["case"] for row in read_csv_rows("out/volumes.csv")] == ["BraTS2021_00002"]
    brats(*predict, tmp_path / "data", "--output", "out").assert_error("--overwrite")


def test_wrong_checkpoints(trained, brats, dataset, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "foreign.ckpt")
    (tmp_path / "cut.ckpt").write_bytes(trained.best.read_bytes()[:5000])
    later = torch.load(trained.best, weights_only=True)
    later["brats"]["format"] += 1
    torch.save(later, tmp_path / "later.ckpt")
    causes = {
        "none.ckpt": "does not exist",
        "foreign.ckpt": "not written by",
        "cut.ckpt": "damaged",
        "later.ckpt": "Upgrade",
    }
    for path, cause in {
        **{tmp_path / n: c for n, c in causes.items()},
        trained.path: "directory",
        trained.config: "not a",
    }.items():
        brats("test", "--ckpt_path", path, "--data.root", dataset).assert_error(path, cause)


def test_a_checkpoint_is_self_contained_and_holds_no_names(trained2d, brats, dataset, tmp_path):
    shutil.copy(trained2d.best, "model.ckpt")
    brats("test", "--ckpt_path", "model.ckpt", "--data.root", dataset, "--output", "s.csv").assert_success()
    assert read_csv_rows("s.csv") == read_csv_rows(trained2d.get_scores_path("test"))
    for path in (trained2d.best, trained2d.last):
        assert b"BraTS2021" not in path.read_bytes()
        assert str(tmp_path.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("run", ["trained", "trained2d"])
@pytest.mark.slow
def test_onnx_gives_the_same_mask_from_its_metadata_alone(request, run, brats, tmp_path):
    run = request.getfixturevalue(run)
    brats("export", "--ckpt_path", run.best, "--output", "model.onnx").assert_success()
    for shape in (SHAPE, (41, 37, 53)):
        write_case(tmp_path / "BraTS2021_00077", "BraTS2021_00077", arrays=create_phantom(77, shape))
        differing_count, tumour_count = compare_with_onnx(run.best, tmp_path / "BraTS2021_00077")
        assert differing_count <= 2 < tumour_count
    assert str(REPO).encode() not in (tmp_path / "cwd" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_onnx_gives_the_same_mask_on_a_real_case(real, trained, brats):
    brats("export", "--ckpt_path", trained.best, "--output", "model.onnx").assert_success()
    differing_count, tumour_count = compare_with_onnx(trained.best, real / "brats2021" / "BraTS2021_00002")
    assert differing_count < tumour_count / 10_000


def compare_with_onnx(checkpoint, case):
    """Voxels where onnxruntime's mask differs from the Segmenter's, and voxels of tumour."""
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    files = [next(case.rglob(f"*_{name}.nii.gz")) for name in metadata["preprocessing"]["modalities"]]
    scans = [load(path).T.astype(np.float32) for path in files]
    box = tuple(slice(hits.min(), hits.max() + 1) for hits in np.nonzero(np.any(scans, axis=0)))
    image = np.stack([np.where(s != 0, (s - s[s != 0].mean()) / s[s != 0].std(), 0)[box] for s in scans])
    image = image.astype(np.float16).astype(np.float32)
    is_3d = len(metadata["axes"]) == 5
    (maps,) = session.run(None, {"image": image[None] if is_3d else image.swapaxes(0, 1)})
    mask = np.zeros(scans[0].shape, np.uint8)
    for region, probability in zip(metadata["regions"], maps[0] if is_3d else maps.swapaxes(0, 1), strict=True):
        mask[box][probability > 0.5] = metadata["labels"][region]
    predicted = np.asarray(Segmenter(checkpoint, cleanup=False, precision=32).segment(case).dataobj)
    return np.count_nonzero(predicted != mask.T), np.count_nonzero(predicted)


def test_a_runs_own_manifest_keeps_the_edition_that_it_was_given(brats, tmp_path):
    cases = {f"study{seed}": write_case(tmp_path / "scans", f"study{seed}", seed) for seed in range(3)}
    manifest = write_manifest(tmp_path / "scans" / "cases.csv", cases)
    assert "3 (3 labelled)" in brats("check", manifest).out
    assert len(json.loads(brats("check", "--json", manifest, "--edition", 2021).assert_success().out)["cases"]) == 3
    brats("fit", "--config", TINY, "--data.root", manifest, "--data.edition", 2021, "--run_dir", "run").assert_success()
    result = brats("predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.root", manifest, "--output", "masks")
    assert "2021 numbering" in result.assert_success().err


@pytest.mark.slow
def test_a_closed_pipe_does_not_lose_the_score_file(trained, dataset, tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    commands = {
        "test.csv": ["test", "--ckpt_path", trained.best],
        "evaluate.csv": ["evaluate", trained.get_masks_directory("test"), dataset, "--split", trained.split],
    }
    for name, args in commands.items():
        subprocess.run([*get_forked_brats(), *args, "--output", tmp_path / name], stdout=write_end)
        assert read_csv_rows(tmp_path / name) == read_csv_rows(trained.get_scores_path("test"))
    os.close(write_end)
