# The SVD paper's models: a short name, the id, the layer that the paper decomposes, and the layer
# that FIA's and NAA's releases attack. The layers apply to every model of that architecture.
# Tables show the id, since the paper's ResNets (v2, at 299 px) are not timm's.
inc-v3: {model: inception_v3.tv_in1k, svd: Mixed_6e, feature: Mixed_5b}
inc-v4: {model: inception_v4.tf_in1k, svd: features.17, feature: features.9}
incres-v2: {model: inception_resnet_v2.tf_in1k, svd: mixed_6a, feature: conv2d_4a}
res-50: {model: resnet50.tv_in1k, svd: layer3, feature: layer2}
res-101: {model: resnet101.tv_in1k, svd: layer3, feature: layer2}
res-152: {model: resnet152.tv_in1k, svd: layer3, feature: layer2}
vgg-16: {model: vgg16.tv_in1k, feature: features.15}
inc-v3-adv: {model: inception_v3.tf_adv_in1k}
incres-v2-ens: {model: inception_resnet_v2.tf_ens_adv_in1k}
inc-v3-ens3: {model: tf_ens3_adv_inc_v3}
inc-v3-ens4: {model: tf_ens4_adv_inc_v3}
