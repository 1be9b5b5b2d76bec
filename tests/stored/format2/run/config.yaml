# brats-lightning 0.1.0, torch 2.16.0, lightning 2.6.6, torchio 1.2.1
weights: null
seed_everything: 0
data:
  root: data
  edition: null
  exclude: ''
  cache_dir: null
  stage_dir: null
  split: null
  shares:
  - 5.0
  - 3.0
  - 2.0
  split_seed: 0
  fold: null
  folds: 5
  patch_size:
  - 16
  - 16
  - 16
  batch_size: 2
  steps_per_epoch: 80
  sampling: tumour
  tumour_share: 0.5
  sampler: null
  patches_per_volume: null
  pool_size: 32
  pool: auto
  preprocessing:
    modalities:
    - t1
    - t1ce
    - t2
    - flair
    normalisation: zscore
    field_of_view: null
    first_slice: null
    resize: null
  transforms: null
  workers: null
  task:
    modalities:
    - t1
    - t1ce
    - t2
    - flair
    classes:
    - oedema
    - necrosis
    - enhancing
    - cavity
    regions:
    - WT:
      - oedema
      - necrosis
      - enhancing
    - TC:
      - necrosis
      - enhancing
    - ET:
      - enhancing
    - RC:
      - cavity
    required_modalities:
      TC: t1ce
      ET: t1ce
    voxel_size_mm: 1.0
  input_checks: true
model:
  network:
    class_path: brats_lightning.networks.FastUNet
    init_args:
      in_channels: 4
      out_channels: 4
      width: 4
      depth: 2
      checkpointing: false
  loss:
    class_path: brats_lightning.losses.HybridLoss
    init_args:
      bce_weight: 0.5
      dice_weight: 1.0
      dice_over: batch
      smoothing: 1.0e-05
  outputs: null
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
  learning_rate: 0.03
  weight_decay: 0.01
  warmup: 0.03
  decay: 0.97
  lr_scheduler: null
  augmentation:
    flip: 0.5
    affine: 0.3
    degrees: 25.0
    zoom: 0.25
    intensity: 1.0
    contrast: 0.15
    gamma: 0.2
    noise: 0.1
    low_resolution: 0.25
    modality_dropout: 0.1
  windows:
    size: null
    overlap: 0.5
    multiple: null
    pad_to_size: false
  cleanup: true
  paper2d_scores: false
  compile: null
wandb:
  mode: auto
  project: null
  entity: null
  overlays: 0
  artifact: false
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
