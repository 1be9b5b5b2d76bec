import pytest
import torch

from brats_lightning import optimizers
from tests.helpers import trigger_at_step, weights


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_muon_equals_torchs_muon_on_hidden_kernels_and_adamw_elsewhere(monkeypatch, layout, precision):
    monkeypatch.setattr(optimizers, "choose_precision", lambda device: precision)
    torch.manual_seed(0)
    hidden, first = torch.randn(12, 8, 3, 3, 3).to(memory_format=layout), torch.randn(8, 4, 3, 3, 3)
    start, matrix, first_copy = hidden.clone(), hidden.clone().flatten(1), first.clone()
    instances = [
        optimizers.Muon([hidden, first], lr=0.01, weight_decay=0.1),
        torch.optim.Muon([matrix], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([first_copy], lr=0.01, weight_decay=0.1),
    ]
    for _ in range(6):
        hidden.grad, first.grad = torch.randn_like(hidden), torch.randn_like(first)
        matrix.grad, first_copy.grad = hidden.grad.flatten(1).clone(), first.grad.clone()
        for optimizer in instances:
            optimizer.step()
    assert (hidden.flatten(1) - matrix).norm() < 0.03 * (start.flatten(1) - matrix).norm()
    torch.testing.assert_close(first, first_copy)


@pytest.mark.slow
def test_a_stopped_muon_run_resumes_to_the_same_weights(train, train_reference, tmp_path):
    muon = ["--model.optimizer", "brats_lightning.optimizers.Muon"]
    assert "Stopped" in train(tmp_path / "run", *muon, *trigger_at_step(1, "SIGTERM")).err
    train(tmp_path / "run", *muon).assert_success()
    torch.testing.assert_close(weights(tmp_path / "run"), weights(train_reference(*muon)), rtol=0, atol=0)


def test_muon_under_a_grad_scaler_unscales_and_skips_an_overflow():
    results = []
    for is_scaled in (False, True):
        torch.manual_seed(0)
        layer, scaler = torch.nn.Conv3d(8, 8, 3), torch.amp.GradScaler("cpu", enabled=is_scaled)
        optimizer = optimizers.Muon(layer.parameters(), lr=0.01, weight_decay=0.1)
        images = list(torch.randn(4, 2, 8, 4, 4, 4))
        for image in [*images[:2], *[images[0] * torch.inf] * is_scaled, *images[2:]]:
            optimizer.zero_grad()
            scaler.scale(layer(image).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(layer.state_dict())
    torch.testing.assert_close(*results)
