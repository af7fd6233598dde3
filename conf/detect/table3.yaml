# The verifier paper's Table 3: the success of four attacks on ResNet-34.
data: cifar100
classifier: runs/resnet34
detectors: []
out: runs/cifar100
