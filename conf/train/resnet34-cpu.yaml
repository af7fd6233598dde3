# ResNet-34 for a CPU: 64 px, under an hour on two cores.
data: cifar100
model: resnet34.a1_in1k
input_size: 64
epochs: 9
out: runs/resnet34
