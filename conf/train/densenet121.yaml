# DenseNet-121, a victim in the verifier paper's Table 1, for a GPU.
data: cifar100
model: densenet121.ra_in1k
input_size: 128
epochs: 30
lr: 5e-4
out: runs/densenet121
