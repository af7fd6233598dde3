# ResNet-34, the verifier paper's primary model, for a GPU.
data: cifar100
model: resnet34.a1_in1k
input_size: 128
epochs: 30
out: runs/resnet34
