# The SVD paper's Tables 5 and 6: the time and SSIM of the eleven baselines.
data: nips2017
sources: [inc-v3]
attacks: [mi-fgsm, di-fgsm, s2i-fgsm, si-ni-fgsm, vt-mi-fgsm, ti-dim, pi-ti-di-fgsm, si-ni-ti-dim,
  vt-ti-dim, admix-ti-dim, s2i-ti-dim]
victims: [inc-v3, inc-v4, incres-v2]
out: runs/table5
