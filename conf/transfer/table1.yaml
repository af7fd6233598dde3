# The images of the SVD paper's Tables 1 and 2 and Figure 1, for `spillover analyze`.
data: nips2017
sources: [inc-v3]
attacks: [s2i-ti-dim]
victims: [inc-v3, res-152, vgg-16]
skip_missing: true
out: runs/table1
