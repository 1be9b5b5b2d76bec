# The 3D paper's experiment. Train on BraTS 2018, then `brats test` on 2019, which leaves the 50 cases that it added.
# docs/papers.md says which settings are the paper's and which are ours.
model:
  network:
    class_path: brats_lightning.networks.UNet3D
    init_args: {width: 64, depth: 4}
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args: {bce_weight: 0.5, dice_over: sample}
  optimizer: torch.optim.Adam
  learning_rate: 0.0003
  weight_decay: 0.0001
  warmup: 0
  decay: 0
  augmentation: {flip: 0, affine: 0, intensity: 0, gamma: 0, noise: 0}
  windows: {size: [32, 160, 160], overlap: 0}
  cleanup: false
data:
  shares: [7, 3, 0]
  split_seed: null
  preprocessing:
    field_of_view: [160, 160, 160]
  sampling: tiles
  patch_size: [32, 160, 160]
  batch_size: 4
trainer:
  max_epochs: 100
