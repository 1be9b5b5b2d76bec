# A W&B sweep, not a training config: `wandb sweep configs/sweep.yaml`, then `wandb agent <id>` on each machine.
# Set --data.root below if your cases are not in ./data.
method: bayes
metric: {name: val/dice, goal: maximize}
parameters:
  model.learning_rate: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  data.tumour_share: {values: [0.3, 0.5, 0.8]}
command: [brats, fit, --config, configs/fast.yaml, --data.root, data, --trainer.max_epochs, "20", "${args}"]
