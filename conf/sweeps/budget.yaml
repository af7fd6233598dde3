# Attacks against budgets. A trial is one pair of cells, without SVD and with it.
program: spillover
method: grid
metric: {name: success_rate, goal: maximize}
command: [spillover, transfer, data=nips2017, limit=200, wandb=online, out=runs/budget, "${args_no_hyphens}"]
parameters:
  attacks: {values: [mi-fgsm, ti-dim, si-ni-fgsm]}
  eps: {values: [4/255, 8/255, 16/255]}
  steps: {values: [5, 10]}
