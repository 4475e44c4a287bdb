# A small convolutional network: the best choice for small images, trained from scratch.
#
# Your own data: --data.root mnist/   or   --data ImageFolderDataModule --data.train photos/
model:
  class_path: TinyCNN
  init_args:
    widths: [32, 64]  # channels per stage of two convolutions; larger images repeat the last stage
    label_smoothing: 0.1
    epochs_per_10k: 14  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: MNISTDataModule
  init_args:
    augment: crop  # small random shifts. auto adds flips, unless they change the labels as on digits and letters
optimizer:
  class_path: MuonAdamW
  init_args:
    lr: 0.005  # peak learning rate, after warmup
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from. `<<` copies an earlier rung
  - &flips {cost: 0.012, epochs_per_10k: [0.5, 16], model.widths: [16, 32], data.augment: auto, model.tta: auto}
  - {cost: 0.5, epochs_per_10k: [7, 28], data.augment: auto, model.tta: auto}
  - &pooled {<<: *flips, cost: 2.4, epochs_per_10k: [20, 60], model.widths: [32, 64, 128], model.global_pooling: true,
     optimizer.weight_decay: 0.1}
  - {<<: *pooled, cost: 7.3, epochs_per_10k: [30, 110], model.widths: [48, 96, 192]}
  - &residual {<<: *pooled, cost: 30, epochs_per_10k: [50, 180], min_samples: 500, model.widths: [64, 128, 256],
     model.depth: 3, model.tta: shift, data.erasing: 0.25, data.max_shift: 0.08}
  - {<<: *residual, cost: 150, epochs_per_10k: [85, 300], min_samples: 2000, gpu: true, model.widths: [128, 256, 256],
     data.batch_size: 256, data.erasing: 0.5}
  - {<<: *residual, cost: 700, epochs_per_10k: [180, 700], min_samples: 10000, model.widths: [128, 256, 512],
     model.depth: 5, data.batch_size: 512, data.erasing: 0.5, data.max_shift: 0.125, data.mixup: 0.2}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.001, high: 0.02, log: true}
  optimizer.weight_decay: {low: 0.01, high: 0.5, log: true}
  data.augment: [none, crop, crop_flip]
  model.label_smoothing: [0.0, 0.1, 0.2]
