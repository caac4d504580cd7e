# Figure 3 of Wang et al., ICASSP 2023: integrated gradients over the layers of four models.
#   lidbench sweep slingua-figure3 data=SLINGUA
# These are four of Table 3's runs; if they are finished, only the attribution is computed.
task: slid
upstream: [wavlm-large, xls-r-300m]
layers: weighted
tuning: [frozen, full]
train: {epochs: 10, cnn: false}
attribute: true
out: runs/slingua
