# The verifier paper's Tables 2 to 5 and Figure 2: every detector.
data: cifar100
classifier: runs/resnet34
out: runs/cifar100
