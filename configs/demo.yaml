# What `brats demo` trains on its phantoms.
model:
  network:
    class_path: brats_lightning.networks.UNet3D
    init_args: {width: 16, depth: 2}
  loss: brats_lightning.losses.HybridLoss
  learning_rate: 0.01
data:
  shares: [16, 3, 5]
  patch_size: [24, 24, 24]
  batch_size: 4
  steps_per_epoch: 40
  tumour_share: 0.7
trainer:
  devices: 1
  max_epochs: 6
