activation_checkpointing: false
channels_last: null
class_weights: null
compile: false
dropout: 0.0
epochs_per_10k: 14.0
focal_gamma: 0.0
label_smoothing: 0.1
lr_interval: null
metrics: null
regression_loss: mse
small_data: 500
warmup: 0.08
widths:
- 2
- 4
