# The verifier paper's Table 1: ResNet-34's images scored on VGG-16 and DenseNet-121.
data: cifar100
classifier: runs/resnet34
victims: [runs/vgg16, runs/densenet121]
detectors: []
out: runs/cifar100
