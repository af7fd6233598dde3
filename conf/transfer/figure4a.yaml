# The SVD paper's Figure 4a: the weight of the plain logits.
data: nips2017
sources: [inc-v3]
attacks: [mi-fgsm]
svd_beta: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
victims: [inc-v4, incres-v2, res-152, res-50, res-101]
skip_missing: true
out: runs/figure4a
