# The SVD paper's Figure 4b: the number of singular values kept.
data: nips2017
sources: [inc-v3]
attacks: [mi-fgsm]
svd_top_k: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
victims: [inc-v4, incres-v2, res-152, res-50, res-101]
skip_missing: true
out: runs/figure4b
