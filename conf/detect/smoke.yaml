# A check for CI: DeepFool must succeed, and low confidence must detect it.
classifier: runs/smoke/classifier
limit: 300
train_limit: 300
adaptive_limit: 8  # The adaptive attack dominates the runtime, and no expectation reads it.
adaptive_steps: 10
attacks: [fgsm, deepfool]
detectors: [forest, max-softmax]
expect:
  - {figure: success_rate_correct, attack: deepfool, at_least: 80}
  - {figure: auc, attack: deepfool, detector: max-softmax, at_least: 55}
out: runs/smoke/detect
