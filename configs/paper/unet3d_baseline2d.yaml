# The 3D paper's 2D baseline: unet3d.yaml with a 2D U-Net on the slices of the same crop.
model:
  network:
    class_path: brats_lightning.networks.UNet2D
    init_args: {width: 64, depth: 5, dropout: 0, batch_norm: true}
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args: {bce_weight: 0.5, dice_over: sample}
  optimizer: torch.optim.Adam
  learning_rate: 0.0003
  weight_decay: 0.0001
  warmup: 0
  decay: 0
  augmentation: {flip: 0, affine: 0, intensity: 0, gamma: 0, noise: 0}
  cleanup: false
data:
  shares: [7, 3, 0]
  split_seed: null
  preprocessing:
    field_of_view: [160, 160, 160]
  sampling: tiles
  patch_size: [160, 160]
  batch_size: 32
trainer:
  max_epochs: 100
