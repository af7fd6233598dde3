data: stored
eps: 16/255
steps: 2
accelerator: auto
limit: null
image_size: null
label_offset: 0
sources:
- stored_net.py:Net
victims:
- stored_net.py:Net
attacks:
- admix-ti-dim
step_size: null
svd:
- false
- true
svd_layer: auto
svd_beta: 0.5
svd_top_k: 1
seed: 0
precision: auto
batch_size: null
chunk_size: null
devices: 1
min_clean_accuracy: 10.0
wandb: disabled
wandb_project: spillover
dry_run: false
out: run
