# A pretrained text encoder: the best choice for texts. Downloads 130 MB for English.
#
# Your own data: --data.train tickets.csv --data.text text --data.target label
model:
  class_path: TextTransformer
  init_args:
    backbone: null  # an encoder's name or directory; null selects by the texts' language
    encoder_size: small  # of the selected encoder: small, base or large
    finetune: null  # head, top, gradual, whole or lora; null is top, unless few-shot data needs only the head
    backbone_lr_factor: null  # 0.5 for a small encoder, and less for a larger one
    epochs_per_10k: 1.2  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: TextDataModule
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.0002  # the head's peak learning rate; low because the head starts as a fitted linear probe
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.2, epochs_per_10k: [0.05, 0.05], model.finetune: head, data.max_length: 64}
  - {cost: 1, epochs_per_10k: [0.3, 3]}
  - {cost: 6, epochs_per_10k: [0.8, 2], model.encoder_size: base}
  - {cost: 13, epochs_per_10k: [1.4, 3.5], min_samples: 2000, gpu: true, model.encoder_size: base, model.finetune: whole}
  - {cost: 32, epochs_per_10k: [1.3, 2.5], model.encoder_size: large}
  - {cost: 65, epochs_per_10k: [2, 4], min_samples: 2000, model.encoder_size: large, model.finetune: whole}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.00005, high: 0.0008, log: true}
  model.finetune: [top, whole]
  model.dropout: [0.0, 0.1]
  model.epochs_per_10k: {low: 0.6, high: 2.5, log: true}
