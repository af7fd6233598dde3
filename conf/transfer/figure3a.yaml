# The SVD paper's Figure 3a: the layer to decompose in Inception-v3.
data: nips2017
sources: [inc-v3]
attacks: [mi-fgsm]
svd_layer: [Conv2d_4a_3x3, Mixed_5d, Mixed_6e, Mixed_7c]
victims: [inc-v4, incres-v2, res-152, res-50, res-101]
skip_missing: true
out: runs/figure3a
