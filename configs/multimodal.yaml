# A table whose columns include free text or images. Downloads about 100 MB per encoder.
#
# Your own data: --data.train listings.csv --data.target price
model:
  class_path: Multimodal
  init_args:
    backbone: null  # text encoder: a BERT-like model's name or directory; null selects by language
    encoder_size: small  # of the selected text encoder: small, base or large
    finetune: top  # for the text encoder: head, top, gradual or whole; head is the fastest
    backbone_lr_factor: null  # 0.5 for a small text encoder, and less for a larger one
    image_backbone: vit_small_patch14_dinov2.lvd142m  # any timm model
    image_finetune: head  # for the image encoder: head (frozen), top or whole
    epochs_per_10k: 1.2  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: MultimodalDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.0002  # the head's peak learning rate; low because the head starts as a fitted linear probe
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.07, epochs_per_10k: [0.05, 0.05], model.finetune: head, model.input_size: 112, data.max_length: 16}
  - {cost: 0.25, epochs_per_10k: [0.05, 0.05], model.finetune: head}
  - {cost: 1, epochs_per_10k: [0.6, 3]}
  - {cost: 5, epochs_per_10k: [0.8, 3], model.encoder_size: base, model.image_finetune: top}
  - cost: 18
    epochs_per_10k: [1.5, 3.5]
    gpu: true
    min_samples: 2000
    model.encoder_size: base
    model.finetune: whole
    model.image_backbone: vit_base_patch14_dinov2.lvd142m
    model.image_finetune: top
  - cost: 50
    epochs_per_10k: [1.8, 5]
    min_samples: 2000
    model.encoder_size: large
    model.finetune: whole
    model.image_backbone: vit_base_patch14_dinov2.lvd142m
    model.image_finetune: whole
search:  # search space of zoo tune
  optimizer.lr: {low: 0.00005, high: 0.0008, log: true}
  model.finetune: [head, top, whole]
  model.epochs_per_10k: {low: 0.6, high: 2.5, log: true}
