# Table 3 of Wang et al., ICASSP 2023: front-ends for singing language identification.
#   lidbench sweep slingua-table3 data=SLINGUA
# What the paper leaves open, and what is chosen here and in the other slingua-* configs:
#   epochs           10; dev, carved from train by video, picks the best
#   which XLS-R      xls-r-300m, which the paper cites; the training data in its Table 2 is xlsr-53's
#   F1 averaging     macro, over the languages of the test split
#   vocal threshold  a singing probability of 0.5 (`lidbench data prepare --vocal-threshold`)
#   finetuning       all weights but the CNN's, at the head's learning rate
task: slid
upstream: [wavlm-large, xls-r-300m]
layers: [last, weighted]
tuning: [frozen, full]
train: {epochs: 10, cnn: false}
include:
  - {upstream: fbank, layers: weighted, tuning: frozen}
out: runs/slingua
