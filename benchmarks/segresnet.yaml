# The peer in recipes.py: the network of MONAI's BraTS bundle, in our loop.
model:
  network:
    class_path: benchmarks.segresnet.SegResNet
    init_args: {init_filters: 16, blocks_down: [1, 2, 2, 4], blocks_up: [1, 1, 1]}
  loss: brats_lightning.losses.HybridLoss
  learning_rate: 0.001
  windows: {size: 64, overlap: 0.25}
data:
  patch_size: [64, 64, 64]
  batch_size: 2
