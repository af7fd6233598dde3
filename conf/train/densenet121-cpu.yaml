# DenseNet-121 for a CPU: 64 px, one epoch.
data: cifar100
model: densenet121.ra_in1k
input_size: 64
epochs: 1
batch_size: 64
lr: 5e-4
test_limit: 2000
out: runs/densenet121
