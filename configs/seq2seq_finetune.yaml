# A pretrained encoder-decoder, for translation, summarization and rewriting. Downloads 550 MB.
#
# Your own data: --data.train pairs.tsv --data.source en --data.target de
#           or   --data.train corpus/train --data.source en --data.target de   (train.en, train.de)
model:
  class_path: PretrainedSeq2Seq
  init_args:
    backbone: null  # a T5, BART or Marian model's name or directory; null selects T5 or FLAN-T5 by the data
    finetune: whole  # whole or lora
    epochs_per_10k: 1.0  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: Seq2SeqDataModule
  init_args:
    max_length: 512
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.0003  # T5's peak learning rate; other models get a tenth of it
    weight_decay: 0.01
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.3, epochs_per_10k: [0.01, 0.2]}
  - {cost: 1, epochs_per_10k: [0.2, 1.2]}
  - {cost: 6, epochs_per_10k: [1.3, 3], model.dropout: 0.1}
  - {cost: 20, epochs_per_10k: [1.1, 3.5], gpu: true, model.size: base, model.dropout: 0.1, optimizer.lr: 0.0002}
  - {cost: 85, epochs_per_10k: [1.4, 4], model.size: large, model.dropout: 0.1, optimizer.lr: 0.00015}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.00005, high: 0.001, log: true}
  model.dropout: [0.0, 0.1]
  model.epochs_per_10k: {low: 0.5, high: 3, log: true}
