"""The module and the data module under a user's own Trainer."""

import functools

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from medpy.metric import binary
from monai.networks import nets

from brats_lightning import BratsDataModule, BratsError, SegmentationModule, Segmenter
from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.losses import CrossEntropyLoss, HybridLoss
from brats_lightning.networks import FastUNet, UNet2D, UNet3D
from tests.helpers import REPO, get_forked_python, load, read_csv_rows, run_process
from tests.training.helpers import QUIET

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class StepRecorder(Callback):
    def __init__(self):
        self.learning_rates, self.images = [], []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.images.append(batch.image)

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])


def create_module(**options):
    return SegmentationModule(FastUNet(width=8, depth=2), HybridLoss(), **{"learning_rate": 0.03, **options})


def create_data(dataset, **options):
    return BratsDataModule(
        dataset, **{"shares": (5, 3, 2), "patch_size": (16, 16, 16), "steps_per_epoch": 5, **options}
    )


def fit(module, data, *callbacks, ckpt_path=None, **options):
    has_checkpoint = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = Trainer(
        **QUIET | {"enable_checkpointing": has_checkpoint, "max_epochs": 2, **options}, callbacks=list(callbacks)
    )
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer


@pytest.fixture(scope="module")
def fitted(dataset, tmp_path_factory):
    """With Lightning's default checkpoint callback and sanity check."""
    seed_everything(0)
    logger = CSVLogger(tmp_path_factory.mktemp("logs"))
    trainer = Trainer(accelerator="cpu", max_epochs=2, logger=logger, log_every_n_steps=50)
    preprocessing = Preprocessing(["flair", "t1ce", "t2"])
    module = SegmentationModule(FastUNet(3, width=8, depth=2), HybridLoss(bce_weight=2), learning_rate=0.03)
    trainer.fit(module, datamodule=create_data(dataset, steps_per_epoch=100, preprocessing=preprocessing))
    return trainer


@pytest.mark.slow
def test_curves_reach_the_logger(fitted):
    rows = read_csv_rows(f"{fitted.logger.log_dir}/metrics.csv")
    assert [row["step"] for row in rows if row["train/loss_step"]] == ["49", "99", "149", "199"]
    for name in ("train/loss", "val/dice_WT", "val/precision_TC", "val/sensitivity_ET", "speed/patches_per_second"):
        assert [row["step"] for row in rows if row[name]] == ["99", "199"]


@pytest.mark.slow
def test_validate_test_and_predict_agree_with_the_commands(fitted, dataset, brats):
    """The data module has the default split and modalities, which are not the checkpoint's."""
    path = fitted.checkpoint_callback.best_model_path
    module, data, trainer = SegmentationModule.load_from_checkpoint(path), BratsDataModule(dataset), Trainer(**QUIET)
    (validation,) = trainer.validate(module, datamodule=data, verbose=False)
    for name in ("val/dice", "val/loss"):
        assert validation[name] == pytest.approx(fitted.callback_metrics[name].item())

    brats("test", "--ckpt_path", path, "--data.root", dataset, "--output", "scores.csv").assert_success()
    expected = read_csv_rows("scores.csv")
    assert {row["case"] for row in expected} == {e.metadata.case.id for e in fitted.datamodule.subsets["test"]}
    (scores,) = trainer.test(module, datamodule=data, ckpt_path=path, verbose=False)
    for name in ("dice", "hd95", "lesion_dice"):
        assert scores[f"test/{name}"] == pytest.approx(np.mean([float(row[name]) for row in expected]))
    assert scores["test/dice"] > 0.6

    masks = dict(trainer.predict(module, datamodule=data))
    assert len(masks) == 10
    case = expected[0]["case"]
    np.testing.assert_array_equal(masks[case].dataobj, Segmenter(path).segment(dataset / case).dataobj)
    target = load(dataset / case / f"{case}_seg.nii.gz")
    assert binary.dc(np.asarray(masks[case].dataobj) > 0, target > 0) == pytest.approx(float(expected[0]["dice"]))


def test_a_format_1_checkpoint_loads_and_predicts():
    stored = REPO / "tests" / "stored" / "format1"
    module = SegmentationModule.load_from_checkpoint(stored / "run" / "checkpoints" / "best.ckpt")
    masks = dict(Trainer(**QUIET).predict(module, datamodule=BratsDataModule(stored / "data")))
    assert np.count_nonzero(masks["BraTS2021_90000"].get_fdata() != load(stored / "BraTS2021_90000.nii.gz")) <= 2


@pytest.mark.parametrize(("cleanup", "expected"), [(True, PostProcessing()), (False, None)])
def test_every_checkpoint_holds_the_cleanup(dataset, tmp_path, cleanup, expected):
    checkpoint = ModelCheckpoint(tmp_path, monitor="train/loss", save_top_k=2)
    fit(create_module(cleanup=cleanup), create_data(dataset), checkpoint)
    assert [Segmenter(path).postprocessing for path in tmp_path.glob("*.ckpt")] == [expected] * 2


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 20}])
def test_the_schedule_warms_up_and_decays(dataset, limit):
    recorder = StepRecorder()
    fit(create_module(warmup=0.2, decay=0.5), create_data(dataset), recorder, **limit)
    expected = np.interp(range(20), [0, 3.96, 10, 20], [0.01, 1, 1, 0]) * 0.03
    np.testing.assert_allclose(recorder.learning_rates, expected)


@pytest.mark.slow
def test_the_schedule_follows_max_time_and_needs_a_limit(dataset):
    recorder = StepRecorder()
    options = {"max_epochs": -1, "limit_val_batches": 0}
    fit(create_module(), create_data(dataset, steps_per_epoch=10**4), recorder, max_time={"seconds": 3}, **options)
    assert recorder.learning_rates[-1] < 0.7 * max(recorder.learning_rates)
    with pytest.raises(BratsError, match="max_epochs"):
        fit(create_module(), create_data(dataset), **options)


def test_batches_follow_the_seed(dataset):
    images = []
    for seed in (1, 1, 2):
        seed_everything(seed)
        fit(create_module(cleanup=False), create_data(dataset), recorder := StepRecorder())
        images.append(torch.stack(recorder.images))
    assert torch.equal(images[0], images[1])
    assert not torch.equal(images[0], images[2])


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 15}])
@pytest.mark.parametrize(("interval", "name"), [(None, "epoch=0-step=5.ckpt"), (7, "epoch=1-step=7.ckpt")])
@pytest.mark.slow
def test_resuming_gives_the_same_weights_whatever_the_seed_is_then(dataset, tmp_path, limit, interval, name):
    modules = []
    for seed, path in enumerate([None, tmp_path / name]):
        seed_everything(seed)
        modules.append(create_module(cleanup=False))
        checkpoint = ModelCheckpoint(tmp_path, save_top_k=-1, every_n_train_steps=interval)
        fit(modules[-1], create_data(dataset), checkpoint, ckpt_path=path, **limit)
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)


def test_another_split_never_holds_out_a_patient_that_the_weights_have_seen(dataset, tmp_path):
    first = fit(create_module(), create_data(dataset, shares=(4, 1, 5)), checkpoint := ModelCheckpoint(tmp_path))
    seen = {row["case"] for row in first.datamodule.get_split_rows() if row["subset"] != "test"}
    data = create_data(dataset, split_seed=1)
    fit(SegmentationModule.load_from_checkpoint(checkpoint.best_model_path), data)
    assert {row["subset"] for row in data.get_split_rows() if row["case"] in seen} == {"train"}
    with pytest.raises(BratsError, match="another split"):
        fit(create_module(), create_data(dataset, split_seed=1), ckpt_path=checkpoint.best_model_path, max_epochs=3)


def test_a_checkpoint_restores_the_recipe_or_asks_for_what_it_lacks(dataset, tmp_path):
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    for name, factory in (("partial", optimizer), ("lambda", lambda weights: optimizer(weights, lr=0.5))):
        fit(create_module(optimizer=factory), create_data(dataset)).save_checkpoint(tmp_path / f"{name}.ckpt")
    (restored,) = fit(
        SegmentationModule.load_from_checkpoint(tmp_path / "partial.ckpt"), create_data(dataset)
    ).optimizers
    assert (type(restored), restored.defaults["momentum"], restored.defaults["lr"]) == (torch.optim.SGD, 0.9, 0.03)
    with pytest.raises(BratsError, match="`optimizer`"):
        fit(SegmentationModule.load_from_checkpoint(tmp_path / "lambda.ckpt"), create_data(dataset))


class HiddenArgument(torch.nn.Module):
    def __init__(self, slope: float = 0.0):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.LeakyReLU(slope), torch.nn.Conv3d(4, 3, 1))

    def forward(self, image):
        return self.layers(image)


@pytest.mark.parametrize(
    ("create_network", "loss", "patch_size"),
    [
        (lambda: UNet3D(width=4, depth=2, narrowing=1, attention=True), HybridLoss(), (16, 16, 16)),
        (lambda: UNet2D(4, width=4, depth=2, batch_norm=True), CrossEntropyLoss(), (16, 16)),
        (
            lambda: nets.SegResNet(in_channels=4, out_channels=3, blocks_down=(1, 1), blocks_up=(1,)),
            HybridLoss(),
            (16,) * 3,
        ),
        (lambda: HiddenArgument(0.5), HybridLoss(), (16, 16, 16)),
    ],
)
def test_a_checkpoint_rebuilds_the_same_network_or_none(dataset, tmp_path, create_network, loss, patch_size):
    module, path = SegmentationModule(create_network(), loss, cleanup=False), tmp_path / "model.ckpt"
    fit(module, create_data(dataset, patch_size=patch_size), max_epochs=1).save_checkpoint(path)
    if not isinstance(module.network, HiddenArgument):
        rebuilt = Segmenter(path).members[0].network
    else:
        with pytest.raises(BratsError, match="load_from_checkpoint"):
            Segmenter(path)
        rebuilt = SegmentationModule.load_from_checkpoint(path, network=create_network()).eval()
    image = torch.randn(1, 4, *patch_size)
    torch.testing.assert_close(rebuilt(image), module.eval()(image))


def test_a_weights_only_checkpoint_holds_the_averaged_weights(dataset, tmp_path):
    module, checkpoint = create_module(), ModelCheckpoint(tmp_path, save_weights_only=True)
    fit(module, create_data(dataset), EMAWeightAveraging(decay=0.9), checkpoint)
    stored = Segmenter(checkpoint.best_model_path).members[0].network
    torch.testing.assert_close(stored.state_dict(), module.network.state_dict())  # The callback has put them there.


def test_stochastic_weight_averaging_keeps_its_learning_rate(dataset):
    averaging = StochasticWeightAveraging(swa_lrs=0.002, swa_epoch_start=2, annealing_epochs=1, device=None)
    fit(create_module(), create_data(dataset), averaging, recorder := StepRecorder(), max_epochs=4)
    assert recorder.learning_rates[15:20] == pytest.approx([0.002] * 5)


@pytest.mark.slow
def test_two_ranks_fit_test_and_predict(dataset, tmp_path):
    script = f"""
import lightning, torch
from brats_lightning import BratsDataModule, SegmentationModule
from brats_lightning.losses import HybridLoss
from brats_lightning.networks import FastUNet
module = SegmentationModule(FastUNet(width=8, depth=2), HybridLoss(), learning_rate=0.03)
data = BratsDataModule({str(dataset)!r}, shares=(4, 3, 3), patch_size=(16, 16, 16), steps_per_epoch=20)
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, max_time="00:01:00:00", log_every_n_steps=5)
trainer.fit(module, datamodule=data)
(scores,) = trainer.test(module, datamodule=data)
cases = [prediction.case for prediction in trainer.predict(module, datamodule=data)]
path = trainer.checkpoint_callback.best_model_path
torch.save((module.state_dict(), scores, cases, path), f"{{trainer.global_rank}}.pt")
"""
    (tmp_path / "script.py").write_text(script)
    run_process("script.py", prefix=get_forked_python(), cwd=tmp_path).assert_success()
    (weights, scores, cases, path), (other_weights, _, other_cases, _) = (
        torch.load(tmp_path / f"{r}.pt") for r in (0, 1)
    )
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert len({*cases, *other_cases}) == 10
    module = SegmentationModule.load_from_checkpoint(path)
    assert Trainer(**QUIET).test(module, datamodule=BratsDataModule(dataset), verbose=False) == [pytest.approx(scores)]
