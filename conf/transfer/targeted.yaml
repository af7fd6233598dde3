# Targeted attacks from an ensemble, with both losses.
data: nips2017
sources: [[res-50, inc-v3, densenet121.ra_in1k]]
attacks: [ti-dim+targeted, ti-dim+target-logit]
steps: 100
step_size: 2/255
victims: [res-50, inc-v4, incres-v2, vgg-16]
out: runs/targeted
