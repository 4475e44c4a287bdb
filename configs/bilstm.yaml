# A bidirectional LSTM that classifies texts. It downloads nothing.
#
# Your own data: --data.train news.csv --data.text text --data.target label
#           or   --data.train reviews/   (one directory of .txt files per class)
model:
  class_path: BiLSTM
  init_args:
    cell: lstm  # or gru
    hidden: 64
    layers: 1
    word_dropout: 0.15
    bag_of_words: true  # adds a linear model on TF-IDF, which is the more accurate with little data
    epochs_per_10k: 5  # less data gets more epochs; --trainer.max_epochs overrides this
data:
  class_path: TextDataModule
  init_args:
    vocab_size: 30000  # subwords, learned from the training split
    max_length: 512
    # With little data, pretrained embeddings help most:
    # embeddings: sentence-transformers/all-MiniLM-L6-v2
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.006  # peak learning rate, after warmup
    weight_decay: 0.05
ladder:  # the sizes that --minutes chooses from
  - {cost: 0.3, epochs_per_10k: [0.3, 2.5], model.embedding_size: 48, model.hidden: 24}
  - {cost: 1, epochs_per_10k: [1.5, 7]}
  - {cost: 4.5, epochs_per_10k: [4, 12], min_samples: 3000, gpu: true, model.embedding_size: 256, model.hidden: 128}
  - {cost: 22, epochs_per_10k: [4, 14], min_samples: 100000, model.embedding_size: 256, model.hidden: 256, model.layers: 2, optimizer.lr: 0.003}
search:  # search space of zoo tune
  optimizer.lr: {low: 0.002, high: 0.02, log: true}
  model.word_dropout: {low: 0.0, high: 0.6}
  model.dropout: {low: 0.0, high: 0.5}
  model.pooling: [max, mean]
  model.hidden: [32, 64, 128]
