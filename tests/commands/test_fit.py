import json
import sys

import pytest
import torch
import yaml

from brats_lightning import fit
from brats_lightning.runs.directory import RunDirectory
from tests.helpers import REPO, TINY, get_forked_python, read_csv_rows, run_process, snapshot, weights, write_case


def test_a_run_is_one_directory(trained):
    for name in (
        "config.yaml",
        "split.csv",
        "metrics.csv",
        "checkpoints/last.ckpt",
        "scores/val.csv",
        "scores/test.csv",
    ):
        assert (trained.path / name).is_file()
    assert "torch 2." in trained.config.read_text()
    assert trained.read_settings()["seed_everything"] == 0
    first, last = trained.read_history()
    assert last["train/loss"] < first["train/loss"]
    assert last["learning_rate"] < 0.001 < first["learning_rate"]
    assert {f"{part}/{name}" for part in ("train", "val") for name in ("loss", "dice", "iou", "accuracy")} < set(last)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--data.root", "nowhere"], ["nowhere", "does not exist"]),
        (["--data.root", "../cwd"], ["holds no cases"]),
        (["--data.batchsize", "3"], ["--data.batch_size"]),
        (["--data.batch_size", "many"], ["batch_size"]),
        (["--data.batch_size", "0"], ["batch_size"]),
        (["--data.edition", "2042"], ["2042", "msd"]),
        (["--data.exclude", "nobody"], ["nobody"]),
        (["--data.fold", "7"], ["--data.fold"]),
        (["--data.patch_size", "[16,16]"], ["FastUNet", "--data.patch_size"]),
        (["--model.network", "no.such.Net"], ["no.such.Net"]),
        (["--model.network.width", "0"], ["width"]),
        (["--model.loss", "torch.nn.BCEWithLogitsLoss"], ["--model.outputs"]),
        (["--trainer.max_time", "10 minutes"], ["DD:HH:MM:SS"]),
        (["--trainer.max_epochs", "null"], ["max_time is required"]),
        (["--trainer.devices", "0"], ["--trainer.devices"]),
        (["--trainer.strategy", "dpp"], ["dpp"]),
        (["--trainer.val_check_interval", "50"], ["val_check_interval"]),
        (["--config", "missing.yaml"], ["missing.yaml"]),
        (["--config", "../tab.yaml"], ["tab.yaml", "line 2"]),
        (["--weights", "../tab.yaml"], ["tab.yaml", "checkpoint"]),
    ],
)
def test_bad_input_gets_one_message(train, tmp_path, args, words):
    (tmp_path / "tab.yaml").write_text("data:\n\tbatch_size: 3\n")
    result = train(tmp_path / "run", *args)
    result.assert_error(*words)
    assert result.err.count("Error") >= 1
    assert len(result.err.splitlines()) < 20
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.slow
def test_no_run_or_dataset_is_overwritten(train, dataset, tmp_path):
    train(tmp_path / "run").assert_success()
    before = snapshot(tmp_path / "run"), snapshot(dataset)
    train(tmp_path / "run").assert_error("has finished")
    longer = ["--trainer.max_epochs", 3]
    train(tmp_path / "run", *longer, "--model.network.width", 4).assert_error("width was 8")
    train(tmp_path / "run", *longer, "--model.loss", "brats_lightning.losses.CrossEntropyLoss").assert_error(
        "model.loss"
    )
    train(tmp_path / "run", *longer, "--data.split_seed", 1).assert_error("split_seed was 0")
    train(dataset / "run").assert_error("inside the dataset")
    train(tmp_path).assert_error("not a run")
    assert (snapshot(tmp_path / "run"), snapshot(dataset)) == before
    train(tmp_path / "run", *longer, "--data.workers", 1, "--model.network.checkpointing", "true").assert_success()
    assert [row["step"] for row in read_csv_rows(tmp_path / "run" / "metrics.csv")] == ["3", "6", "9"]


@pytest.mark.parametrize("limit", [["--trainer.max_steps", 7], ["--trainer.max_time", "00:00:00:02"]])
@pytest.mark.slow
def test_a_run_finishes_under_any_limit(train, tmp_path, limit):
    long_run = ["--trainer.max_epochs", 10**6, "--trainer.check_val_every_n_epoch", 10**5]
    train(tmp_path / "run", *long_run, *limit).assert_success()
    history = RunDirectory(tmp_path / "run").read_history()
    assert ["val/dice" in row for row in history] == [False] * (len(history) - 1) + [True]
    assert history[-1]["learning_rate"] < 0.4 * max(row["learning_rate"] for row in history)
    torch.testing.assert_close(weights(tmp_path / "run", "best"), weights(tmp_path / "run"))
    train(tmp_path / "run", *long_run, *limit).assert_error("has finished")
    train(tmp_path / "run", "--trainer.max_epochs", len(history) + 2).assert_success()
    assert [row["epoch"] for row in RunDirectory(tmp_path / "run").read_history()] == list(range(len(history) + 2))


@pytest.mark.parametrize("loss", ["HybridLoss", "CrossEntropyLoss"])
@pytest.mark.parametrize(("network", "patch"), [("UNet3D", "[16,16,16]"), ("UNet2D", "[16,16]")])
@pytest.mark.slow
def test_either_loss_with_either_network(train, tmp_path, network, patch, loss):
    model = ["--model.network", f"brats_lightning.networks.{network}", "--model.loss", f"brats_lightning.losses.{loss}"]
    train(tmp_path / "run", *model, "--data.patch_size", patch).assert_success()
    assert len(weights(tmp_path / "run")["network.head.bias"]) == {"HybridLoss": 3, "CrossEntropyLoss": 4}[loss]


@pytest.mark.slow
def test_bf16_learns(dataset, tmp_path):
    run = fit(
        TINY,
        run_dir=tmp_path / "run",
        data={"root": dataset, "steps_per_epoch": 40},
        trainer={"precision": "bf16-mixed"},
    )
    assert run.read_history()[-1]["val/dice"] > 0.5


@pytest.mark.slow
def test_a_cpu_never_trains_in_bf16_on_a_level_of_two_slices(train, tmp_path):
    deep = ["--model.network.depth", 3, "--trainer.precision"]
    train(tmp_path / "asked", *deep, "bf16-mixed").assert_error("--trainer.precision 32")
    assert "32-true" in train(tmp_path / "default", *deep, "null").assert_success().err
    assert (
        "bf16-mixed"
        in train(tmp_path / "larger", *deep, "bf16", "--data.patch_size", "[96,16,16]").assert_success().err
    )


@pytest.mark.parametrize("network", ["monai.networks.nets.SegResNet", "tests.plugins.Pointwise"])
@pytest.mark.slow
def test_a_third_party_network_loss_and_transform(brats, dataset, tmp_path, network):
    settings = {
        "model": {
            "network": {"class_path": network},
            "loss": {"class_path": "monai.losses.DiceLoss", "init_args": {"sigmoid": True}},
            "outputs": "regions",
        },
        "data": {
            "root": str(dataset),
            "transforms": [{"class_path": "torchio.RandomBiasField", "init_args": {"p": 0.5}}],
        },
    }
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    brats("fit", "--config", TINY, "--config", tmp_path / "settings.yaml", "--run_dir", "run").assert_success()
    brats(
        "test", "--ckpt_path", "run/checkpoints/best.ckpt", "--trainer.precision", 32, "--output", "s.csv"
    ).assert_success()
    assert read_csv_rows("s.csv") == read_csv_rows("run/scores/test.csv")
    brats("fit", "--run_dir", "run", "--trainer.max_epochs", 3).assert_success()


@pytest.mark.slow
def test_fine_tuning_starts_from_the_weights_and_inherits_their_patients(trained, train, brats, dataset, tmp_path):
    for seed in range(20, 24):
        write_case(tmp_path / "new", f"BraTS2021_{seed:05}", seed)
    tune = ["--weights", trained.best, "--model.learning_rate", 1e-5]
    train(tmp_path / "new_only", *tune, "--data.root", tmp_path / "new").assert_success()
    assert RunDirectory(tmp_path / "new_only").read_history()[0]["val/dice"] > 0.6
    brats(
        "test", "--ckpt_path", tmp_path / "new_only/checkpoints/best.ckpt", "--data.root", dataset, "--output", "s.csv"
    ).assert_success()
    assert {row["case"] for row in read_csv_rows("s.csv")} == {
        row["case"] for row in read_csv_rows(trained.get_scores_path("test"))
    }
    train(tmp_path / "both", *tune, "--data.root", f"[{dataset},{tmp_path / 'new'}]").assert_success()
    seen = {row["case"] for row in read_csv_rows(trained.split) if row["subset"] != "test"}
    assert {row["subset"] for row in read_csv_rows(tmp_path / "both" / "split.csv") if row["case"] in seen} == {"train"}
    train(tmp_path / "leak", *tune, "--data.split", trained.split).assert_error("starting weights have seen")
    train(tmp_path / "other", *tune, "--model.network.width", 4).assert_error("don't fit")


def test_the_sweep_files_arguments_work(brats, dataset):
    sweep = yaml.safe_load((REPO / "configs" / "sweep.yaml").read_text())
    sampled = {name: choice.get("min") or choice["values"][0] for name, choice in sweep["parameters"].items()}
    fixed = [
        {"configs/fast.yaml": REPO / "configs/fast.yaml", "data": dataset}.get(arg, arg)
        for arg in sweep["command"][1:-1]
    ]
    brats(
        *fixed, "--config", TINY, *(f"--{name}={value}" for name, value in sampled.items()), "--run_dir", "run"
    ).assert_success()
    assert sweep["metric"]["name"] in read_csv_rows("run/metrics.csv")[0]


def test_light_commands_never_import_torch(dataset, tmp_path):
    script = "import json, sys\nfrom brats_lightning.cli import main\nfor a in json.loads(sys.argv[1]): main(a)\n"
    masks = str(dataset / "BraTS2021_00001")
    commands = [["--help"], ["check", masks], ["prepare", masks], ["evaluate", "--help"]]
    script = script.replace("for a", "import atexit; atexit.register(lambda: print('torch' in sys.modules))\nfor a")
    assert (
        run_process("-c", script, json.dumps(commands), prefix=[sys.executable])
        .assert_success()
        .out.endswith("False\n")
    )


@pytest.mark.slow
def test_a_plain_script_with_transforms_runs_once(dataset, tmp_path):
    data = {"root": str(dataset), "transforms": [{"class_path": "torchio.RandomNoise"}], "steps_per_epoch": 2}
    script = f"import brats_lightning\nprint('started')\nbrats_lightning.fit({str(TINY)!r}, data={data}, run_dir='run')"
    (tmp_path / "script.py").write_text(script)
    assert run_process("script.py", prefix=get_forked_python(), cwd=tmp_path).assert_success().out.count("started") == 1
