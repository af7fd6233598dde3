# ViT-B/16 for a CPU: 64 px, one epoch.
data: cifar100
model: vit_base_patch16_224.augreg2_in21k_ft_in1k
input_size: 64
epochs: 1
lr: 1e-4
test_limit: 2000
out: runs/vit-b16
