# ViT-B/16, as in the verifier paper's Section 4.2, for a GPU.
data: cifar100
model: vit_base_patch16_224.augreg2_in21k_ft_in1k
input_size: 224
epochs: 5
lr: 5e-5
out: runs/vit-b16
