# The classifier of `detect smoke`.
epochs: 2
batch_size: 32
limit: 2000
test_limit: 300
out: runs/smoke/classifier
