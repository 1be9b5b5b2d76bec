# The 3D paper's network and loss, on tumour-biased patches, with augmentation, Muon and whole-brain inference.
model:
  network:
    class_path: brats_lightning.networks.UNet3D
    init_args: {width: 32, depth: 4}
  loss: brats_lightning.losses.HybridLoss
  optimizer: brats_lightning.optimizers.Muon
  learning_rate: 0.002
data:
  patch_size: [128, 128, 128]
  batch_size: 2
  steps_per_epoch: 250
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 5
