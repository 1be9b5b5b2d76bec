# The 2D paper's network, inputs and loss, on tumour-biased slices at full resolution, with augmentation.
model:
  network:
    class_path: brats_lightning.networks.UNet2D
    init_args: {width: 32, depth: 5}
  loss: brats_lightning.losses.CrossEntropyLoss
  learning_rate: 0.0005
data:
  preprocessing:
    modalities: [flair, t1ce]
  patch_size: [192, 160]
  batch_size: 64
  steps_per_epoch: 250
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 5
