# A check for CI: a small attack must fool its source, and transfer.
data: samples
sources: [resnet18.a1_in1k]
attacks: [ti-dim]
victims: [resnet18.a1_in1k, resnet34.a1_in1k]
expect:
  - {figure: success_rate, victim: resnet18.a1_in1k, at_least: 50}
  - {figure: success_rate, victim: transfer mean, at_least: 15}
out: runs/smoke/transfer
