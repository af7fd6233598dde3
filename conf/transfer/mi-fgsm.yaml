# MI-FGSM in the SVD paper's Table 3, on the victims comparable with the paper's.
data: nips2017
sources: [inc-v3]
attacks: [mi-fgsm]
victims: [inc-v3, inc-v4, incres-v2]
out: runs/mi-fgsm
