# An ensemble of small perceptrons, boosted trees and kernel regressions that predicts one column of a table from the others.
#
# Your own data: --data.train houses.csv --data.target price
model:
  class_path: TabularEnsemble
  init_args:
    members: null  # members of each group; null means 8, or 1 for a large table
    hidden: null  # hidden layer widths; null means [64, 64], or wider for a large table
    dropout: 0.25  # for a noisy target; reduced if the columns nearly determine the target
    ratios: true
    extrapolate: true  # regression follows the linear trend beyond the training range
    trees: 200  # boosted trees in each member of the tree group; 0 for none
    kernel_centers: 512  # of each kernel regression, for a small table; 0 for none
    epochs_per_10k: 30  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: TabularDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.05  # peak learning rate, after warmup
    betas: [0.9, 0.95]
    weight_decay: 0.2  # for a noisy target; reduced like dropout
trainer:
  precision: 32-true  # the matrix products are too small to gain from mixed precision
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.02, epochs_per_10k: [1, 30], model.members: 1, model.width_factor: 0.5}
  - {cost: 0.4, epochs_per_10k: [9, 24], model.trees: 100}
  - {cost: 1, epochs_per_10k: [26, 45]}
  - {cost: 1.8, epochs_per_10k: [30, 45], model.groups: 3, model.trees: 300}
  - {cost: 3, epochs_per_10k: [30, 50], model.groups: 5, model.trees: 300}
  - {cost: 5, epochs_per_10k: [32, 50], model.groups: 7, model.trees: 500, model.tree_depths: [4, 6]}
  - {cost: 8, epochs_per_10k: [33, 55], gpu: true, model.groups: 12, model.trees: 600, model.tree_depths: [4, 6]}
  - {cost: 14, epochs_per_10k: [34, 60], model.groups: 18, model.trees: 1000, model.tree_depths: [3, 5, 7],
     model.kernel_centers: 1024}
  - {cost: 26, epochs_per_10k: [35, 65], model.groups: 24, model.trees: 1000, model.tree_depths: [3, 5, 7],
     model.kernel_centers: 1024, model.width_factor: 1.5}
  - {cost: 55, epochs_per_10k: [38, 75], model.groups: 48, model.trees: 1500, model.tree_depths: [3, 5, 7],
     model.kernel_centers: 2048, model.width_factor: 1.5}
  - {cost: 130, epochs_per_10k: [45, 120], min_samples: 5000, model.groups: 66, model.trees: 2000,
     model.tree_depths: [4, 6, 8], model.width_factor: 2}
  # A large table has few epochs and one member per group. These rungs take precedence, and train for longer.
  - {cost: 4, epochs_per_10k: [60, 110], min_samples: 50001, model.groups: 3}
  - {cost: 9, epochs_per_10k: [80, 170], min_samples: 50001, model.groups: 5}
  - {cost: 25, epochs_per_10k: [100, 220], min_samples: 50001, model.groups: 10}
  - {cost: 75, epochs_per_10k: [110, 260], min_samples: 50001, model.groups: 16, model.width_factor: 1.5}
  - {cost: 240, epochs_per_10k: [120, 300], min_samples: 50001, model.groups: 30, model.width_factor: 2}
  - {cost: 850, epochs_per_10k: [130, 500], min_samples: 50001, model.groups: 48, model.width_factor: 3}
search:  # search space of zoo tune, in order of expected gain
  model.hidden: [[64, 64, 64], [128, 128, 64], [128, 128], [64, 64]]
  model.epochs_per_10k: [70, 30, 120]
  model.input_dropout: [0.15, 0.05, 0.0]
  optimizer.lr: {low: 0.015, high: 0.1, log: true}
  model.dropout: {low: 0.0, high: 0.5}
  optimizer.weight_decay: {low: 0.03, high: 1.0, log: true}
  model.ratios: [true, false]
  data.batch_size: [64, 128, 256]
