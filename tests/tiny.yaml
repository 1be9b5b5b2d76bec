model:
  network:
    class_path: brats_lightning.networks.FastUNet
    init_args: {width: 8, depth: 2}
  loss: brats_lightning.losses.HybridLoss
  learning_rate: 0.03
data:
  shares: [5, 3, 2]
  patch_size: [16, 16, 16]
  steps_per_epoch: 3
trainer:
  accelerator: cpu
  max_epochs: 2
  precision: 32-true
