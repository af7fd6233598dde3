# Attacks, scoring and a whole grid on a GPU, with no download.
accelerator: cuda
pretrained: false
features: [attacks, scoring, grid]
attacks: [mi-fgsm, ti-dim, si-ni-fgsm, vt-mi-fgsm, admix-ti-dim, s2i-ti-dim, spill, bsr, sia]
steps: 2
limit: 128
rounds: 1
