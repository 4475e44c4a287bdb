# A pretrained ResNet-50 with a new head, for photographs. Downloads 100 MB of weights.
#
# Your own data: --data.train photos/   (one directory per class)
model:
  class_path: ResNet
  init_args:
    backbone: resnet50.a1_in1k  # any timm ResNet; --model.weights reads a local file instead
    two_stages: true
    finetune: auto  # head, top, gradual, whole or lora; auto means top if the linear probe's loss is high
    backbone_lr_factor: 0.5
    freeze_batchnorm: true
    epochs_per_10k: 1  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: ImageFolderDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.0006  # the head's peak learning rate; low because the head starts as a fitted linear probe
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from; the time that the linear probe leaves goes to fine-tuning
  - {cost: 0.2, epochs_per_10k: [0.05, 1], model.input_size: 96}
  - {cost: 0.5, epochs_per_10k: [0.05, 1], model.input_size: 160}
  - {cost: 1, epochs_per_10k: [0.05, 2]}
  - {cost: 8, epochs_per_10k: [2, 6], model.finetune: top, model.tta: auto, data.augment: auto}
  - &whole
    cost: 35
    epochs_per_10k: [6, 20]
    min_samples: 2000
    gpu: true
    model.finetune: whole
    model.layer_decay: 0.9
    model.drop_path: 0.05
    model.tta: auto
    data.augment: auto
  - &deeper
    <<: *whole
    cost: 160
    epochs_per_10k: [15, 50]
    gpu: false
    model.backbone: resnet101.a1_in1k
    model.drop_path: 0.1
    data.augment: resized_crop
  - <<: *deeper
    cost: 1000
    epochs_per_10k: [40, 150]
    min_samples: 5000
    model.backbone: resnet152.a1_in1k
    model.input_size: 288
    model.layer_decay: 0.95
    data.mixup: 0.2
search:  # search space of zoo tune
  model.finetune: [head, top]
  optimizer.lr: {low: 0.0001, high: 0.003, log: true}
  model.backbone_lr_factor: {low: 0.1, high: 1.0, log: true}
  model.label_smoothing: [0.0, 0.1, 0.2]
