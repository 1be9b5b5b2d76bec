# The 2D paper's experiment. Run it once for each of BraTS 2017 to 2020, with that edition as --data.root.
# docs/papers.md says which settings are the paper's and which are ours.
model:
  network:
    class_path: brats_lightning.networks.UNet2D
    init_args: {width: 32, depth: 5, dropout: 0.2}
  loss: brats_lightning.losses.CrossEntropyLoss
  optimizer: torch.optim.Adam
  learning_rate: 0.001
  weight_decay: 0
  warmup: 0
  decay: 0
  augmentation: {flip: 0, affine: 0, intensity: 0, gamma: 0, noise: 0}
  cleanup: false
  paper2d_scores: true
data:
  shares: [68, 20, 12]
  preprocessing:
    modalities: [flair, t1ce]
    normalisation: minmax
    field_of_view: [100, 240, 240]
    first_slice: 22
    resize: [128, 128]
  sampling: tiles
  patch_size: [240, 240]
  batch_size: 100  # One case.
trainer:
  max_epochs: 235
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/loss, patience: 10}
