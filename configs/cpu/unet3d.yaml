# configs/unet3d.yaml, sized for a machine without a GPU.
model:
  network:
    class_path: brats_lightning.networks.UNet3D
    init_args: {width: 16, depth: 3}
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args: {bce_weight: 3}
  optimizer: brats_lightning.optimizers.Muon
  learning_rate: 0.005
data:
  patch_size: [24, 24, 24]
  batch_size: 12
  steps_per_epoch: 250
  tumour_share: 0.3
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 4
