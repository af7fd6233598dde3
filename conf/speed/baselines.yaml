# The SVD paper's eleven baselines.
attacks: [mi-fgsm, di-fgsm, s2i-fgsm, si-ni-fgsm, vt-mi-fgsm, ti-dim, pi-ti-di-fgsm, si-ni-ti-dim,
  vt-ti-dim, admix-ti-dim, s2i-ti-dim]
