# VGG-16, a victim in the verifier paper's Table 1, for a GPU.
data: cifar100
model: vgg16.tv_in1k
input_size: 128
epochs: 30
lr: 1e-4
out: runs/vgg16
