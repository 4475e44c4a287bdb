# A pretrained ViT-S/14 (DINOv2): the best choice for photographs. Downloads 90 MB of weights.
#
# Your own data: --data.train photos/   (one directory per class)
model:
  class_path: ViT
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m  # any timm ViT
    input_size: 224
    token_blocks: 1  # the head reads the class token and the mean patch token
    finetune: auto  # head, top, gradual, whole or lora; auto means top if the linear probe's loss is high
    backbone_lr_factor: 0.1
    epochs_per_10k: 1  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: ImageFolderDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.0006  # the head's peak learning rate; low because the head starts as a fitted linear probe
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from; the time that the linear probe leaves goes to fine-tuning
  - {cost: 0.2, epochs_per_10k: [0.05, 1], model.input_size: 84}
  - {cost: 0.45, epochs_per_10k: [0.05, 1], model.input_size: 140}
  - {cost: 1, epochs_per_10k: [0.05, 1]}
  - {cost: 2.1, epochs_per_10k: [0.05, 1], model.backbone: &base vit_base_patch14_dinov2.lvd142m, model.input_size: 168}
  - {cost: 3.5, epochs_per_10k: [0.05, 2], model.backbone: *base}
  - {cost: 28, epochs_per_10k: [2, 5], model.backbone: *base, model.drop_path: 0.1}
  - &whole
    cost: 80
    epochs_per_10k: [4, 10]
    min_samples: 2000
    gpu: true
    model.backbone: *base
    model.finetune: whole
    model.layer_decay: 0.8
    model.drop_path: 0.1
    model.tta: auto
    data.augment: auto
  - cost: 100
    epochs_per_10k: [2, 6]
    model.backbone: &large vit_large_patch14_dinov2.lvd142m
    model.backbone_lr_factor: 0.05
    model.drop_path: 0.1
  - &large_whole
    <<: *whole
    cost: 400
    epochs_per_10k: [6, 20]
    gpu: false
    model.backbone: *large
    model.backbone_lr_factor: 0.05
    model.layer_decay: 0.9
    model.drop_path: 0.2
    data.augment: resized_crop
  - <<: *large_whole
    cost: 2200
    epochs_per_10k: [15, 60]
    min_samples: 5000
    model.input_size: 336
    data.mixup: 0.2
search:  # search space of zoo tune
  model.finetune: [head, top]
  optimizer.lr: {low: 0.0001, high: 0.003, log: true}
  model.backbone_lr_factor: {low: 0.01, high: 0.3, log: true}
  model.label_smoothing: [0.0, 0.1, 0.2]
