# A transformer that turns one text into another: sentences, symbols or characters.
#
# Your own data: --data.train pairs.tsv --data.source de --data.target en
#           or   --data.train corpus/train --data.source de --data.target en   (train.de, train.en)
model:
  class_path: Seq2Seq
  init_args:
    width: 256
    encoder_layers: 3
    decoder_layers: 2
    dropout: 0.0  # set it to auto when you train for longer
    epochs_per_10k: 6.0  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: Seq2SeqDataModule
  init_args:
    vocab_size: 6000  # subwords for both languages, learned from the training split
    max_length: 256
optimizer:
  class_path: MuonAdamW
  init_args:
    lr: 0.003  # peak learning rate, after warmup
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.026, epochs_per_10k: [0.7, 6], model.width: 64, model.encoder_layers: 2, model.decoder_layers: 1}
  - {cost: 0.26, epochs_per_10k: [3, 8], model.width: 128}
  - {cost: 1, epochs_per_10k: [4, 8]}
  - {cost: 2.1, epochs_per_10k: [8, 18], model.dropout: auto, optimizer.weight_decay: 0.1}
  - cost: 6
    epochs_per_10k: [16, 55]
    model.encoder_layers: 4
    model.decoder_layers: 3
    model.mlp_ratio: 3.0
    model.dropout: auto
    optimizer.weight_decay: 0.2
  - cost: 31
    epochs_per_10k: [30, 90]
    gpu: true
    model.encoder_layers: 6
    model.decoder_layers: 4
    model.mlp_ratio: 4.0
    model.dropout: auto
    model.consistency_weight: 1.0
    optimizer.weight_decay: 0.1
  - cost: 135
    epochs_per_10k: [40, 160]
    min_samples: 50000
    model.width: 512
    model.heads: 8
    model.encoder_layers: 6
    model.decoder_layers: 6
    model.dropout: auto
    model.consistency_weight: 1.0
    data.vocab_size: 10000
    optimizer.lr: 0.0015
  - cost: 700
    epochs_per_10k: [130, 400]
    min_samples: 300000
    model.width: 512
    model.heads: 8
    model.encoder_layers: 8
    model.decoder_layers: 6
    model.mlp_ratio: 4.0
    model.dropout: 0.1
    model.consistency_weight: 1.0
    data.vocab_size: 16000
    data.batch_tokens: 8192
    optimizer.lr: 0.0015
search:  # search space of zoo tune
  optimizer.lr: {low: 0.001, high: 0.01, log: true}
  model.dropout: {low: 0.0, high: 0.3}
  model.label_smoothing: [0.0, 0.1, 0.2]
