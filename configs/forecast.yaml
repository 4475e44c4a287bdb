# Quantile forecasts of one time series or many: a global network, blended with Chronos-2.
#
# Your own data: --data.train sales.csv --data.time day --data.series store --data.target units --data.horizon 28
model:
  class_path: Forecaster
  init_args:
    backbone: auto  # Chronos-2 if it can be loaded; null for the network alone, which can be exported
    members: 4
    hidden: [128, 128]
    step_hidden: 24
    dropout: 0.1
    epochs_per_10k: 5  # an epoch is 100 batches, and more data gets more; --trainer.max_epochs overrides this
data:
  class_path: ForecastDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.05  # peak learning rate, after warmup
    betas: [0.9, 0.95]
    weight_decay: 0.02
trainer:
  precision: 32-true  # the matrix products are too small to gain from mixed precision
  check_val_every_n_epoch: 1000000  # only after the last step: a few origins are too noisy to select an epoch
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.02, epochs_per_10k: [1, 5], model.backbone: null, model.members: 1}
  - {cost: 0.25, epochs_per_10k: [3, 12], model.backbone: null}
  - {cost: 1, epochs_per_10k: [3, 12]}
  - {cost: 2, epochs_per_10k: [8, 14], gpu: true, model.members: 16}
  - {cost: 10, epochs_per_10k: [14, 30], min_samples: 100000, model.members: 16, model.hidden: [256, 256, 256], model.step_hidden: 48}
  - {cost: 80, epochs_per_10k: [40, 150], min_samples: 2000000, model.members: 16, model.hidden: [512, 512, 512], model.step_hidden: 64}
search:  # search space of zoo tune
  model.epochs_per_10k: [10, 3, 20, 5]
  optimizer.lr: {low: 0.015, high: 0.15, log: true}
  model.dropout: {low: 0.0, high: 0.4}
  optimizer.weight_decay: {low: 0.005, high: 0.3, log: true}
  model.hidden: [[128, 128], [64], [256, 256, 256]]
