# A check for CI: an undefended model must lose its accuracy at a small budget.
data: samples
model: resnet18.a1_in1k
eps: [2/255, 4/255]
expect:
  - {figure: robust_accuracy, at_most: 50}
out: runs/smoke/evaluate
