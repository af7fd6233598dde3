accelerator: auto
wandb: disabled
wandb_project: spillover
data: data
limit: null
image_size: null
label_offset: 0
batch_size: null
devices: 1
min_clean_accuracy: 10.0
precision: fp32
chunk_size: null
classifier: classifier
victims: []
attacks:
- pgd
eps: '0.1'
steps: null
seed: 0
detectors:
- name: forest
  trees: 5
- name: feature-forest
  trees: 5
- all
train_limit: null
top_k:
- 1
costs: []
out: detect
