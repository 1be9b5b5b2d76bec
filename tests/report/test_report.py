import base64
import hashlib
import io
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from statsmodels.stats.multitest import multipletests

from brats_lightning.metrics.score_file import write_scores
from brats_lightning.report.statistics import compute_t_test
from brats_lightning.report.tables import Table
from tests.helpers import read_csv_rows, run_process, write_case, write_manifest
from tests.report.helpers import MARKUP, Page, create_rows, write_run, write_score_file


def draw_dice(seed, case_count=12):
    return {f"c{index}": round(value, 4) for index, value in enumerate(np.random.default_rng(seed).random(case_count))}


@pytest.fixture
def manifest(tmp_path):
    cases = {f"c{index}": write_case(tmp_path / "scans", f"c{index}") for index in range(12)}
    columns = {"Scanner Site": [MARKUP] * 4 + ["north"] * 6 + [""] * 2, "age": range(50, 62), "edition": [2021] * 12}
    return write_manifest(tmp_path / "cases.csv", cases, **columns)


def test_a_trained_run_has_scores_plots_and_pictures(trained, brats):
    brats("report", trained.path).assert_success()
    page = Page()
    dice = [float(row["dice"]) for row in read_csv_rows(trained.get_scores_path("test")) if row["region"] == "TC"]
    assert page.get_rows("Method", "Dice")[1]["Dice"] == f"{np.mean(dice):.4f}"
    images = page.get_attributes("img")
    assert all(image["src"].startswith("data:") for image in images)
    # Distributions, volumes and curves; then two cases, in two modalities, three planes and three columns.
    assert len(images) == 4 + 2 * 3 + 4 + 2 * 2 * 3 * 3

    def count_green_and_yellow(description):
        source = next(image["src"] for image in images if image["alt"] == description)
        red, green, blue = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))).astype(int).T
        return np.sum(green - red > 80), np.sum((red - blue > 120) & (green - blue > 120))

    assert all(count_green_and_yellow("flair, axial, Truth"))
    green_count, yellow_count = count_green_and_yellow("t1ce, axial, Truth")
    assert green_count == 0 < yellow_count


def test_two_methods_by_three_seeds(brats):
    patients = {f"c{index}": f"p{index // 2}" for index in range(12)}
    runs = [
        write_run(f"{name}-seed{seed}", create_rows(draw_dice(width + seed)), seed, width, patients)
        for seed in range(3)
        for name, width in (("narrow", 8), ("wide", 16))
    ]
    brats("report", *runs).assert_success()
    page = Page()
    narrow, wide = (np.array([list(draw_dice(width + seed).values()) for seed in range(3)]) for width in (8, 16))
    spreads = [f"{array.mean():.4f} ± {array.mean(axis=1).std(ddof=1):.4f}" for array in (narrow, wide)]
    assert [row["Dice"] for row in page.get_rows("Method", "Dice")] == spreads
    assert spreads[0].replace("±", r"$\pm$") in page.text
    (difference,) = page.get_rows("Holm p")
    expected = compute_t_test(wide.reshape(3, 6, 2).mean(axis=2), -narrow.reshape(3, 6, 2).mean(axis=2))
    assert (difference["Patients"], difference["95% interval"]) == ("6", f"{expected.low:+.4f} to {expected.high:+.4f}")
    assert float(difference["Mean difference"]) == pytest.approx(wide.mean() - narrow.mean(), abs=1e-4)
    assert "Wilcoxon p" not in difference
    assert page.get_rows("Setting") == [{"Setting": "model.network.width", "narrow": "8", "wide": "16"}]
    assert page.get_rows("Case")[0]["wide\nWT"] == f"{wide[:, 0].mean():.4f}"
    for fact in ("UNet3D(width=16)", "2 GPUs (H100)", "5.0 min a run, 15.0 min in all", "the 2023 rules (GLI)"):
        assert fact in page.text


def test_paired_differences_use_the_shared_cases_and_one_holm_family(brats):
    first, second, third = draw_dice(0, 30), dict(reversed(draw_dice(1, 20).items())), draw_dice(2, 30)
    third = {case: round(value / 3, 4) for case, value in third.items()}
    files = [write_score_file(f"{index}.csv", dice) for index, dice in enumerate((first, second, third))]
    brats("report", *files).assert_success()
    pairs = (first, second), (first, third), (second, third)
    differences = [np.round([new[case] - old[case] for case in old if case in new], 9) for old, new in pairs]
    p_values = [stats.ttest_1samp(values, 0).pvalue for values in differences]
    expected = {
        "Patients": [20, 30, 20],
        "Mean difference": list(map(np.mean, differences)),
        "p": p_values,
        "Wilcoxon p": [stats.wilcoxon(values).pvalue for values in differences],
        "Holm p": multipletests(p_values, method="holm")[1],
    }
    rows = Page().get_rows("Holm p")
    for column, values in expected.items():
        assert [float(row[column]) for row in rows] == pytest.approx(values, rel=1e-2)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_other_regions_undefined_scores_and_absent_columns(brats):
    rows = create_rows({"a": 0.2, "b": 0.4}, ["lesion core"], lesion_dice=math.nan, lesion_hd95=math.inf)
    rows += create_rows({"a": 0.9}, ["rim"], lesion_dice=0.5, lesion_hd95=2.0)
    for name in ("new.csv", "copy.csv"):
        write_scores(Path(name), rows)
    Path("old.csv").write_text("case,region,dice\na,rim,0.5\nz,GTV,1\n")
    brats("report", "new.csv", "copy.csv", "old.csv").assert_success()
    page = Page()
    means = [list(row.values()) for row in page.get_rows("Method", "Dice")]
    assert ["new", "lesion core", "2", "0.3000", "n/a", "inf"] in means
    assert ["old", "rim", "1", "0.5000", "n/a", "n/a"] in means
    assert list(page.get_rows("Holm p")[-1].values()) == ["Dice", "rim", "1", "-0.4000", *["n/a"] * 4]
    assert "no volumes to plot" in page.text


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("scanner site", {MARKUP: range(4), "north": range(4, 10), "(no value)": range(10, 12)}),
        ("age", {f"{50 + start} to {52 + start}": range(start, start + 3) for start in (0, 3, 6, 9)}),
    ],
)
def test_subgroups(brats, manifest, column, expected):
    dice, options = draw_dice(0), ["--group_by", column, "--data.root", manifest]
    brats("report", write_score_file("a.csv", dice), write_score_file("b.csv", draw_dice(1)), *options).assert_success()
    page = Page()
    means = {row["Subgroup"]: float(row["Dice"]) for row in page.get_rows("Subgroup", "Dice") if row["Method"] == "a"}
    expected_means = {name: np.mean([dice[f"c{index}"] for index in indices]) for name, indices in expected.items()}
    assert means == pytest.approx(expected_means, abs=1e-4)
    assert [int(row["Patients"]) for row in page.get_rows("Subgroup", "Holm p")] == list(map(len, expected.values()))


def test_an_unknown_subgroup_column_or_dataset_is_refused(brats, manifest):
    scores = write_score_file("a.csv", draw_dice(0))
    brats("report", scores, "--group_by", "sex", "--data.root", manifest).assert_error("sex", "scanner_site, age")
    brats("report", scores, "--group_by", "grade").assert_error("--data.root", "c0")


@pytest.mark.slow
def test_names_stay_text_in_the_page_and_the_figures(brats):
    rows = create_rows({MARKUP: 0.5}, [r"$\x{$"], true_ml=0.0, predicted_ml=3.0)
    runs = write_run(MARKUP, rows), write_run(r"_$\y{$", rows, width=4)
    brats("report", *runs, "--figures", "figures").assert_success()
    page = Page()
    assert page.get_rows("Method", "Dice")[0]["Method"] == page.get_rows("Case")[0]["Case"] == MARKUP
    assert all(image["src"].startswith("data:") for image in page.get_attributes("img"))
    assert len(list(Path("figures").iterdir())) == 3 * 2
    assert Image.open("figures/dice.png").width == 3.5 * 300
    assert re.search(rb"/MediaBox \[ 0 0 252 ", Path("figures/dice.pdf").read_bytes())


def test_markdown_and_latex_are_escaped():
    table = Table(["Method", "Dice"], [[r"[a] \input{x} | 5% <b>", "0.50 ± 0.10"]], 1)
    assert r"{[}a] \textbackslash{}input\{x\} \textbar{} 5\% \textless{}b\textgreater{} &" in table.to_latex()
    assert r"0.50 $\pm$ 0.10 \\" in table.to_latex()
    assert len(re.findall(r"(?<!\\)[|<]", table.to_markdown().splitlines()[-1])) == 3


def test_1251_cases_stay_small_and_the_policy_allows_only_the_pages_own_code(brats):
    files = [write_score_file(f"{seed}.csv", draw_dice(seed, 1251), regions=["WT", "TC", "ET"]) for seed in range(2)]
    brats("report", *files).assert_success()
    page = Page()
    assert len(page.get_rows("Case")) == 1251
    assert len(page.html) < 1e6
    policy = next(meta["content"] for meta in page.get_attributes("meta") if "http-equiv" in meta)
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for tag in ("script", "style"):
        (code,) = re.findall(f"<{tag}>(.*?)</{tag}>", page.html, re.DOTALL)
        assert f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'" in policy


def test_only_our_own_files_are_replaced(brats):
    scores = write_score_file("a.csv", {"c": 0.5})
    for _ in range(2):
        brats("report", scores, "--figures", ".").assert_success()
    for name in ("dice.pdf", "report.html"):
        Path(name).write_text("mine")
        brats("report", scores, "--figures", ".").assert_error(name)
        assert Path(name).read_text() == "mine"


def test_nothing_is_written_into_the_dataset(brats, manifest):
    run, directory = write_run("run", create_rows({"c0": 0.5}), root=str(manifest)), manifest.parent / "scans" / "c3"
    brats("report", run, "--output", directory / "a.html").assert_error("--output", "inside the dataset")
    brats("report", run, "--figures", directory).assert_error("--figures", "inside the dataset")
    shutil.copytree(directory, "data/c3")
    scores = write_score_file("a.csv", {"c3": 0.5})
    brats("report", scores, "--data.root", "data", "--output", "data/a.html").assert_error("inside the dataset")


def test_invalid_inputs_are_refused(brats, tmp_path):
    brats("report", tmp_path).assert_error("neither a run directory nor a score file")
    brats("report", write_score_file("bad.csv", {"c": math.nan})).assert_error("bad.csv", "line 2", "dice")


@pytest.mark.slow
def test_the_report_does_not_import_torch():
    modules = "brats_lightning.commands.report, brats_lightning.report.previews"
    run_process(
        "-c", f"import sys, {modules}; assert 'torch' not in sys.modules", prefix=[sys.executable]
    ).assert_success()
