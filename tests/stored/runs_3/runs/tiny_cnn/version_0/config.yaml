seed_everything: 0
trainer:
  monitor: null
  patience: null
  checkpoint_minutes: 5.0
  log_graph: false
  log_histograms: false
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning.pytorch.callbacks.EMAWeightAveraging
    init_args:
      device: null
      use_buffers: true
      decay: 0.999
      update_every_n_steps: 1
      update_starting_at_step: null
      update_starting_at_epoch: null
      multi_avg_fn: null
  fast_dev_run: false
  max_epochs: 1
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
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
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
model:
  class_path: zoo.models.TinyCNN
  init_args:
    widths:
    - 2
    - 4
    dropout: 0.0
    epochs_per_10k: 14.0
    warmup: 0.08
    lr_interval: null
    label_smoothing: 0.1
    focal_gamma: 0.0
    class_weights: null
    regression_loss: mse
    init_from: null
    compile: false
    activation_checkpointing: false
    channels_last: null
    small_data: 500
    metrics: null
data:
  class_path: zoo.data.ImageFolderDataModule
  init_args:
    train: null
    val: null
    test: null
    image_size: null
    channels: null
    skip_unreadable: false
    image: null
    root: null
    augment: crop
    mixup: 0.0
    allow_subfolders: false
    target: null
    task: null
    label_separator: null
    group: null
    time: null
    columns: null
    encoding: utf-8
    decimal: null
    day_first: null
    last_year: null
    gaps: null
    target_transform: null
    batch_size: null
    val_fraction: null
    test_fraction: null
    split_seed: 0
    balanced: false
    num_workers: 0
optimizer:
  class_path: zoo.models.MuonAdamW
  init_args:
    lr: 0.005
    weight_decay: 0.05
    momentum: 0.95
    betas:
    - 0.9
    - 0.99
lr_scheduler: null
