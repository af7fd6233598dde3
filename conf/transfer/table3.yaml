# The SVD paper's Table 3 with timm's ResNets: 3.7 million gradients, for a GPU.
data: nips2017
sources: [inc-v3, inc-v4, incres-v2, res-152]
attacks: [mi-fgsm, di-fgsm, s2i-fgsm, si-ni-fgsm, vt-mi-fgsm]
victims: [inc-v3, inc-v4, incres-v2, res-152, res-50, res-101]
skip_missing: true
out: runs/table3
