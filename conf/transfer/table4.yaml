# The SVD paper's Table 4: ten defences, and JPEG and R&P on a timm backbone too.
data: nips2017
sources: [inc-v3, inc-v4, incres-v2, res-152]
attacks: [ti-dim, pi-ti-di-fgsm, vt-ti-dim, admix-ti-dim, s2i-ti-dim]
victims: [inc-v3-adv, inc-v3-ens3, inc-v3-ens4, incres-v2-ens, hgd, rp, nips-r3, jpeg, rs, nrp,
  rp+incres-v2, jpeg+incres-v2]
skip_missing: true
out: runs/table4
