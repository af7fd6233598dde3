# The SVD paper's Figure 3b: the layer to decompose in ResNet-152.
data: nips2017
sources: [res-152]
attacks: [mi-fgsm]
svd_layer: [layer1, layer2, layer3, layer4]
victims: [inc-v3, inc-v4, incres-v2, res-50, res-101]
skip_missing: true
out: runs/figure3b
