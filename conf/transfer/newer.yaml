# BSR and SIA (TransferAttack's variants), PGN, MEF and SGM beside S2I-TI-DIM.
data: nips2017
sources: [res-50]
attacks: [s2i-ti-dim, bsr, sia, pgn, mef, sgm]
victims: [res-50, inc-v3, inc-v4, incres-v2, vgg-16, densenet121.ra_in1k]
out: runs/newer
