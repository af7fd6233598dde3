# SVD fusion's settings. The trials share the cell without SVD, which is crafted once for each seed.
program: spillover
method: grid
metric: {name: svd_gain, goal: maximize}
command: [spillover, transfer, data=nips2017, limit=200, wandb=online, out=runs/svd, "${args_no_hyphens}"]
parameters:
  attacks: {values: [ti-dim]}
  svd_layer: {values: [Mixed_5d, Mixed_6e, Mixed_7c]}
  svd_beta: {values: [0.25, 0.5, 0.75]}
  seed: {values: [0, 1]}
