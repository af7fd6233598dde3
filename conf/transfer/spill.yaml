# `spill` beside baselines at an equal number of gradients.
data: nips2017
image_size: 224
sources: [resnet50.tv_in1k]
attacks: [spill, bpa, bsr, sia, ti-dim]
eps: 8/255
max_gradients: 13
svd: false
victims:
  - inc-v3
  - swin_tiny_patch4_window7_224.ms_in1k
  - vit_base_patch16_224.augreg2_in21k_ft_in1k
  - {model: resnet50.a1_in1k, defence: {name: jpeg, quality: 75}}
out: runs/spill
