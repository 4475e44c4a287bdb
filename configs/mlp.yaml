# A multilayer perceptron on small images: the fastest baseline.
#
# Your own data: --data.root mnist/   or   --data ImageFolderDataModule --data.train photos/
model:
  class_path: MLP
  init_args:
    hidden: [512, 256]
    input_dropout: 0.1
    label_smoothing: 0.1
    epochs_per_10k: 28  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: MNISTDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.003  # peak learning rate, after warmup
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.015, epochs_per_10k: [1, 15], model.hidden: [256]}
  - {cost: 0.3, epochs_per_10k: [8, 70]}
  - {cost: 3.5, epochs_per_10k: [80, 300], gpu: true, data.augment: crop}
  - {cost: 15, epochs_per_10k: [140, 600], min_samples: 2000, model.hidden: [1024, 512, 512], data.augment: crop}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.001, high: 0.02, log: true}
  optimizer.weight_decay: {low: 0.01, high: 0.5, log: true}
  model.input_dropout: {low: 0.0, high: 0.3}
  model.dropout: {low: 0.0, high: 0.4}
  model.hidden: [[512, 256], [1024, 256], [512, 256, 256]]
