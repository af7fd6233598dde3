# The verifier paper's Section 4.2: FGSM on ViT-B/16, and the forest at k = 1 and 40.
data: cifar100
classifier: runs/vit-b16
attacks: [fgsm]
detectors: [forest]
top_k: [1, 40]
out: runs/cifar100-vit
