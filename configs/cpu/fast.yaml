# configs/fast.yaml, sized for a machine without a GPU.
model:
  network:
    class_path: brats_lightning.networks.FastUNet
    init_args: {width: 16, depth: 3}
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args: {bce_weight: 3}
  optimizer: brats_lightning.optimizers.Muon
  learning_rate: 0.005
  augmentation: {contrast: 0.3}
data:
  patch_size: [24, 24, 24]
  batch_size: 16
  steps_per_epoch: 500
trainer:
  max_epochs: 15
