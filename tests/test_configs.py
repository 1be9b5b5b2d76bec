"""The shipped configs."""

import json

import pytest
import torch
import yaml

from benchmarks.memory import CHECKPOINTING, step_bytes
from brats_lightning.commands.fit import build
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.training.data.augmentation import PatchTable
from brats_lightning.training.data.batches import PoolBatch
from tests.helpers import REPO, read_csv_rows

CONFIGS = REPO / "configs"
TRAINING_CONFIGS = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.yaml") if path.stem != "sweep")


@pytest.mark.parametrize("config", TRAINING_CONFIGS)
@pytest.mark.slow
def test_a_full_size_step_never_waits_for_the_device(config):
    """The meta device raises on any read of a value."""
    cli = build(["--config", str(CONFIGS / config), "--data.task", "gli"])
    model, data = cli.model.to("meta"), cli.datamodule
    model.codec = LabelCodec(data.task, model.outputs)
    shapes = {(): torch.int64, (3,): torch.int32, (3, 4): torch.int32, (4, 4): torch.float32}
    with torch.device("meta"):
        columns = [torch.empty(data.batch_size, *shape, dtype=dtype) for shape, dtype in shapes.items()]
        intensities, resolutions = (
            torch.empty(data.batch_size, 4, data.input_shape[0]),
            torch.empty(data.batch_size, 3, 2),
        )
        table = PatchTable(*columns, intensities, columns[0], resolutions)
        source = PoolBatch(torch.empty(64, 4 * 10**6, 4).half(), torch.empty(64, 4 * 10**6).byte(), table)
    model.compute_loss(*data.batch_builder.build(source, False), True)[0].backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize("config", ["unet3d.yaml", "unet2d.yaml", "fast.yaml"])
@pytest.mark.slow
def test_full_size_configs_fit_their_cards(config):
    plain, checkpointed = step_bytes(CONFIGS / config), step_bytes(CONFIGS / config, *CHECKPOINTING)
    assert checkpointed < plain < 0.5 * 24e9
    assert checkpointed < 0.75 * 8e9


@pytest.mark.parametrize(
    ("config", "shape", "channels"),
    [
        ("unet3d", (4, 4, 32, 160, 160), 3),
        ("unet3d_baseline2d", (32, 4, 160, 160), 3),
        ("unet2d", (100, 2, 128, 128), 4),
    ],
)
@pytest.mark.slow
def test_paper_configs_run_on_real_cases_with_the_papers_shapes(real, brats, tmp_path, config, shape, channels):
    cases = [str(path) for path in sorted((real / "brats2018" / "HGG").iterdir())[:3]]
    args = ["--config", CONFIGS / "paper" / f"{config}.yaml", "--data.root", json.dumps(cases), "--run_dir", "run"]
    shapes = []

    def record_shapes(module, inputs, output):
        if type(module).__name__.startswith("UNet") and module.training:
            shapes.append((inputs[0].shape, output.shape[1]))

    with torch.nn.modules.module.register_module_forward_hook(record_shapes):
        brats(
            "fit", *args, "--model.network.width", 2, "--model.network.depth", 2, "--trainer.max_steps", 1
        ).assert_success()
    assert shapes == [(shape, channels)] * 2  # The start-up check, and the step.
    assert len(read_csv_rows("run/scores/val.csv")) == 3
    if config == "unet2d":
        case, mean = read_csv_rows("run/scores/test_paper2d.csv")
        assert [name.startswith("paper2d_") for name in case] == [False] + [True] * 10
        assert float(mean["paper2d_voxel_accuracy"]) > 0.5


@pytest.mark.parametrize("config", [name for name in TRAINING_CONFIGS if name.startswith("paper")])
def test_paper_configs_simulate_no_low_resolution(config):
    assert build(["--config", str(CONFIGS / config), "--data.task", "gli"]).model.augmentation.low_resolution == 0


def test_the_bce_ablation_differs_only_in_its_loss():
    hybrid, bce = (
        yaml.safe_load((CONFIGS / "paper" / name).read_text()) for name in ("unet3d.yaml", "unet3d_bce.yaml")
    )
    assert bce["model"].pop("loss")["init_args"]["dice_weight"] == 0
    del hybrid["model"]["loss"]
    assert bce == hybrid
