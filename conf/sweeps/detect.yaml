# Detectors against PGD's budget, on the classifier of `spillover train resnet34`.
program: spillover
method: grid
metric: {name: auc, goal: maximize}
command: [spillover, detect, data=cifar100, classifier=runs/resnet34, attacks=pgd, wandb=online,
  out=runs/detect-sweep, "${args_no_hyphens}"]
parameters:
  detectors: {values: [forest, mahalanobis, feature-squeezing]}
  eps: {values: [2/255, 4/255, 8/255]}
