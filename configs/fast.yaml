# Aims at the most Dice for the time. This size is extrapolated from small runs on a CPU: see docs/fast.md.
model:
  network:
    class_path: brats_lightning.networks.FastUNet
    init_args: {width: 48, depth: 5}
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args: {bce_weight: 3}
  optimizer: brats_lightning.optimizers.Muon
  learning_rate: 0.002
data:
  patch_size: [96, 96, 96]
  batch_size: 6
  steps_per_epoch: 500
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 4
