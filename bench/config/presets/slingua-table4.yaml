# Table 4 of Wang et al., ICASSP 2023: 5 hours, 50 hours and all of the training songs.
#   lidbench sweep slingua-table4 data=SLINGUA
# The paper does not say how its subsets were drawn. These are nested, and equally long
# in each language. slingua-table3.yaml states the other open points.
task: slid
upstream: [fbank, wavlm-large]
layers: last
train: {epochs: 10, hours: [5, 50, null]}
out: runs/slingua
