# configs/unet2d.yaml, sized for a machine without a GPU.
model:
  network:
    class_path: brats_lightning.networks.UNet2D
    init_args: {width: 16, depth: 4}
  loss: brats_lightning.losses.CrossEntropyLoss
  learning_rate: 0.002
data:
  preprocessing:
    modalities: [flair, t1ce]
  patch_size: [96, 96]
  batch_size: 16
  steps_per_epoch: 500
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 2
