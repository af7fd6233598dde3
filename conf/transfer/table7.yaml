# The SVD paper's Tables 7 and 8: feature attacks, their -pd variants, and mi-pd.
data: nips2017
sources: [inc-v3, inc-v4, incres-v2, res-152]
attacks: [fda, fia, naa, fda-pd, fia-pd, naa-pd, mi-pd]
victims: [inc-v3, inc-v4, incres-v2, res-152, inc-v3-adv, inc-v3-ens3, inc-v3-ens4, incres-v2-ens]
skip_missing: true
out: runs/table7
