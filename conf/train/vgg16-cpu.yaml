# VGG-16 for a CPU: 32 px, one epoch.
data: cifar100
model: vgg16.tv_in1k
input_size: 32
epochs: 1
batch_size: 256
lr: 2e-4
test_limit: 2000
out: runs/vgg16
