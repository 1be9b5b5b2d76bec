"""The GPU's path on CPU tensors: the device pool, the compiled step, and no host reads."""

import pytest
import torch

from brats_lightning.runs.directory import RunDirectory
from tests.helpers import BRATS, TINY, add_callback, run_process, weights

pytestmark = pytest.mark.slow
MUON = ["--model.optimizer", "brats_lightning.optimizers.Muon", "--model.learning_rate", 0.003]
POOL = ["--data.pool", "device", "--data.pool_size", 2]


def read_losses(run_directory):
    return [row["train/loss"] for row in RunDirectory(run_directory).read_history()]


@pytest.fixture
def aot_eager_backend(monkeypatch):
    """Dynamo and AOTAutograd, without generating C++."""
    real_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: real_compile(function, backend="aot_eager", dynamic=False)
    )
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=False):
        yield


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_host_reads_values_only_on_logging_steps(dataset, tmp_path, world_size):
    args = ["--trainer.devices", world_size, "--data.steps_per_epoch", 11, "--trainer.log_every_n_steps", 5]
    args += [
        *MUON,
        *POOL,
        *add_callback("tests.plugins.CountHostReads", directory=tmp_path),
        "--trainer.gradient_clip_val",
        12,
    ]
    run_process("fit", "--config", TINY, "--data.root", dataset, "--run_dir", tmp_path / "run", *args).assert_success()
    for rank in range(world_size):  # 11 and 22 end the epochs.
        assert set(torch.load(tmp_path / f"rank{rank}.pt")) == {5, 10, 11, 15, 20, 22}


def test_inductor_on_two_ranks_compiles_once_and_gives_the_eager_losses(dataset, tmp_path, monkeypatch):
    # Inductor would import torch in a new process for each instruction set, and for its pool of workers.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    args = [
        "fit",
        "--config",
        TINY,
        "--data.root",
        dataset,
        *MUON,
        "--trainer.devices",
        2,
        "--data.steps_per_epoch",
        9,
    ]
    compiled = ["--model.compile", "true", *POOL, *add_callback("tests.plugins.ForbidRecompiles", directory=tmp_path)]
    assert "uncompiled" not in run_process(*args, *compiled, "--run_dir", tmp_path / "compiled").assert_success().err
    assert [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)] == [(2, {})] * 2  # The gather, and the step.
    run_process(*args, "--data.pool_size", 2, "--run_dir", tmp_path / "eager").assert_success()
    assert read_losses(tmp_path / "compiled") == pytest.approx(read_losses(tmp_path / "eager"), rel=2e-3)


@pytest.mark.parametrize("network", ["FastUNet", "UNet3D", "UNet2D"])
def test_each_network_is_one_graph_and_checkpoints_load_either_way(train, tmp_path, aot_eager_backend, network):
    args = ["--model.network", f"brats_lightning.networks.{network}", "--model.learning_rate", 1e-4, *POOL]
    args += ["--data.patch_size", "[16,16]", "--model.network.dropout", 0] if network == "UNet2D" else []
    train(
        tmp_path / "a",
        *args,
        "--model.compile",
        "true",
        *add_callback("tests.plugins.ForbidRecompiles", directory=tmp_path),
    ).assert_success()
    assert torch.load(tmp_path / "rank0.pt") == (2, {})
    train(tmp_path / "b", *args).assert_success()
    # Resuming is the same for every network, and compiles again.
    for name, should_compile in (("a", "false"), ("b", "true")) if network == "UNet2D" else ():
        train(tmp_path / name, *args, "--model.compile", should_compile, "--trainer.max_epochs", 3).assert_success()
    assert read_losses(tmp_path / "a") == pytest.approx(read_losses(tmp_path / "b"), abs=1e-4)
    assert weights(tmp_path / "a").keys() == weights(tmp_path / "b").keys()


def test_a_compiled_result_that_differs_is_not_used(train, tmp_path, aot_eager_backend):
    args = ["--model.network", "tests.plugins.DiffersWhenCompiled"]
    result = train(tmp_path / "compiled", *args, "--model.compile", "true").assert_success()
    assert "runs uncompiled" in result.err
    assert "differs from the eager one" in result.err
    train(tmp_path / "eager", *args).assert_success()
    torch.testing.assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"), rtol=0, atol=0)


def test_without_a_compiler_training_continues_and_logs_the_cause(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    args = ["--data.root", dataset, "--run_dir", tmp_path / "run", "--model.compile", "true"]
    result = run_process("fit", "--config", TINY, *args, prefix=BRATS).assert_success()  # torch reads CXX on import.
    assert "runs uncompiled" in result.err
    assert "C++ compiler" in result.err
