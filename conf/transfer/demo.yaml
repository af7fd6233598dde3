# Two attacks, with and without SVD, on eight photographs.
data: samples
sources: [inc-v3]
attacks: [mi-fgsm, ti-dim]
victims: [inc-v3, resnet18.a1_in1k, densenet121.ra_in1k]
out: runs/demo
