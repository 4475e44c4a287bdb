# A small vision transformer, trained from scratch.
#
# Your own data: --data.root mnist/   or   --data ImageFolderDataModule --data.train photos/
model:
  class_path: ViT
  init_args:
    stem: [32, 64]  # channels of the convolutions before patch embedding; [] for none
    width: 96
    depth: 2
    heads: 3
    label_smoothing: 0.1
    epochs_per_10k: 19  # less data gets more epochs; --trainer.max_epochs overrides this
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
  - {cost: 0.015, epochs_per_10k: [0.8, 20], model.stem: [16, 32], model.width: 48, model.depth: 1}
  - &flips {cost: 0.5, epochs_per_10k: [9, 50], data.augment: auto, model.tta: auto}
  - &wide {<<: *flips, cost: 3.6, epochs_per_10k: [28, 120], model.stem: [48, 96], model.width: 144, model.depth: 3,
     optimizer.weight_decay: 0.1}
  - &deep {<<: *wide, cost: 20, epochs_per_10k: [60, 240], min_samples: 2000, gpu: true, model.stem: [64, 128],
     model.width: 192, model.depth: 6, model.tta: shift, data.erasing: 0.5, data.max_shift: 0.08}
  - {<<: *deep, cost: 120, epochs_per_10k: [130, 700], min_samples: 10000, gpu: false, model.stem: [128, 256],
     model.width: 288, model.depth: 8, model.heads: 6, model.dropout: 0.1, data.max_shift: 0.125, data.mixup: 0.2}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.001, high: 0.02, log: true}
  optimizer.weight_decay: {low: 0.01, high: 0.5, log: true}
  data.augment: [none, crop, crop_flip]
  model.depth: [2, 3, 4]
  model.dropout: [0.0, 0.1]
