# The five headline upstreams, frozen, on the 10-minute and 1-hour tracks of any corpus.
#   lidbench sweep headline data=CORPUS
# A linear head for 30 epochs; dev picks the epoch and the learning rate.
task: [lid-10min, lid-1h]
upstream: [fbank, wavlm-large, xls-r-300m, mhubert-147, mms-300m]
seed: [1, 2, 3]
train: {epochs: 30, lr: [1e-3, 1e-2]}
out: runs/headline
